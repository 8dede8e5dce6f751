//! One `flotilla serve`, with its own directory and loopback address.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};

use flotilla::api::MemberId;
use flotilla::client::{Client, Config, Credentials, Wait};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use super::{PATIENCE, eventually, flotilla, scratch, under_limit, wait_until};

/// Below the ports that the kernel gives out, so nothing takes them while a node is down.
const CLIENT_PORT: u16 = 12_379;
const PEER_PORT: u16 = 12_380;
const METRICS_PORT: u16 = 12_381;
/// Long enough that a busy machine causes no election. A closed connection starts one without it.
const ELECTION_TIMEOUT: &str = "--election-timeout=10000";
pub const CAP_MIB: usize = 256;
const LOG_LINES_SHOWN: usize = 40;

/// Dropping it kills the process, and shows its log if the test has failed.
pub struct Node {
    pub name: String,
    pub host: Ipv4Addr,
    /// For both clients and peers.
    pub scheme: &'static str,
    /// They follow the name, the directory and the URLs, and so may override them.
    pub flags: Vec<String>,
    /// What its clients log in with.
    pub credentials: Option<Credentials>,
    directory: TempDir,
    process: Option<Child>,
}

impl Node {
    /// Not yet started.
    pub fn new(name: &str, flags: &[&str]) -> Self {
        let random_host = || Ipv4Addr::new(127, fastrand::u8(100..255), fastrand::u8(..), fastrand::u8(1..255));
        let host =
            std::iter::repeat_with(random_host).take(100).find(|host| TcpListener::bind((*host, CLIENT_PORT)).is_ok());
        let (host, flags) = (host.expect("the port is free"), flags.iter().map(ToString::to_string).collect());
        Self {
            name: name.to_owned(),
            host,
            scheme: "http",
            flags,
            credentials: None,
            directory: scratch(),
            process: None,
        }
    }

    /// A cluster of one, which serves.
    pub fn alone(flags: &[&str]) -> Self {
        let mut node = Self::new("alone", flags);
        node.start();
        node.wait_until_serving();
        node
    }

    /// One with a single shard and [`CAP_MIB`] of memory. The cap is on all that is mapped for writing, whether or not
    /// it is ever touched, which is harsher than a control group's.
    pub fn capped(flags: &[&str]) -> Self {
        let mut node = Self::new("capped", &[&["--shards=1"], flags].concat());
        node.start_with(under_limit(&format!("-c 0 && ulimit -S -d {}", CAP_MIB << 10)));
        node.wait_until_serving();
        node
    }

    pub fn data_dir(&self) -> PathBuf {
        self.directory.path().join("data")
    }

    pub fn client_address(&self) -> SocketAddr {
        (self.host, CLIENT_PORT).into()
    }

    pub fn peer_address(&self) -> SocketAddr {
        (self.host, PEER_PORT).into()
    }

    pub fn client_url(&self) -> String {
        format!("{}://{}", self.scheme, self.client_address())
    }

    pub fn peer_url(&self) -> String {
        format!("{}://{}", self.scheme, self.peer_address())
    }

    pub fn start(&mut self) {
        let mut command = flotilla();
        command.arg("serve");
        self.start_with(command);
    }

    /// Adds the node's flags to a command that serves. The log starts anew.
    pub fn start_with(&mut self, mut command: Command) {
        assert!(self.process.is_none(), "{} is running", self.name);
        command.args(["--name", &self.name, "--data-dir"]).arg(self.data_dir());
        command.args([format!("--listen-metrics-urls=http://{}:{METRICS_PORT}", self.host)]);
        command.args(["--listen-client-urls", &self.client_url(), "--listen-peer-urls", &self.peer_url()]);
        command
            .arg(ELECTION_TIMEOUT)
            .args(&self.flags)
            .stderr(File::create(self.directory.path().join("log")).unwrap());
        self.process = Some(command.spawn().unwrap());
    }

    pub fn is_started(&self) -> bool {
        self.process.is_some()
    }

    pub fn pid(&self) -> u32 {
        self.process.as_ref().expect("the node is running").id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(self.process.as_ref().expect("the node is running")), signal).unwrap();
    }

    /// kill -9
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.wait_for_exit();
    }

    /// SIGTERM, which must end the process cleanly.
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        assert!(self.wait_for_exit().success());
    }

    pub fn wait_for_exit(&mut self) -> ExitStatus {
        let process = self.process.as_mut().expect("the node is running");
        let status = eventually("the node exits", || process.try_wait().unwrap().ok_or("it runs"));
        self.process = None;
        status
    }

    /// Waits for the node to exit with an error that has all these words.
    #[track_caller]
    pub fn expect_failure(&mut self, words: &[&str]) {
        assert_eq!(self.wait_for_exit().code(), Some(1));
        let log = self.log();
        let error = &log[log.find("Error: ").expect("it says why")..];
        assert!(words.iter().all(|word| error.contains(word)), "{error}");
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.directory.path().join("log")).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("{} logs {text:?}", self.name), || self.log().contains(text));
    }

    /// Waits until the node has been part of a quorum, whatever credentials it asks for.
    #[track_caller]
    pub fn wait_until_serving(&mut self) {
        wait_until(&format!("{} serves", self.name), || {
            let status = self.process.as_mut().expect("the node is started").try_wait().unwrap();
            assert_eq!(status, None, "{} has exited", self.name);
            self.log().contains("ready to serve")
        });
    }

    /// For a client that stays on this node.
    pub fn client_config(&self) -> Config {
        let mut config = Config::new([self.client_url()]).unwrap();
        (config.follow_primary, config.timeout, config.credentials) = (false, PATIENCE, self.credentials.clone());
        config
    }

    pub fn client(&self) -> Client {
        Client::blocking(self.client_config()).unwrap()
    }

    pub fn id(&self) -> MemberId {
        self.client().status().wait().unwrap().header.member
    }

    /// The status and body of a page on the metrics port.
    pub fn page(&self, path: &str) -> (u16, String) {
        let (status, _, body) = http((self.host, METRICS_PORT).into(), &format!("GET {path}"), "", "");
        (status, body)
    }

    /// The sum of the series whose name and labels start so.
    pub fn metric(&self, prefix: &str) -> f64 {
        let (_, page) = self.page("/metrics");
        let lines = page.lines().filter(|line| line.starts_with(prefix));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}

/// The status, head and body of the answer to `request`, which is a method and a path. Each header ends its line.
pub fn http(address: SocketAddr, request: &str, headers: &str, body: &str) -> (u16, String, String) {
    let mut socket = eventually("the port is open", || TcpStream::connect(address));
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    let request = format!("{request} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
    socket.write_all(request.as_bytes()).unwrap();
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    let (head, body) = response.split_once("\r\n\r\n").expect("the response has a head");
    (head.split(' ').nth(1).unwrap().parse().unwrap(), head.to_owned(), body.to_owned())
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Some(mut process) = self.process.take() {
            process.kill().ok();
            process.wait().ok();
        }
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!(
                "The log of {}:\n{}\n",
                self.name,
                lines[lines.len().saturating_sub(LOG_LINES_SHOWN)..].join("\n")
            );
        }
    }
}
