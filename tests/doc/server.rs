// Included by the client's documentation examples.

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Runs an example against a real node: this same program, started again with the arguments of `flotilla serve`.
#[cfg(feature = "server")]
fn with_server(example: impl FnOnce(&str) -> Outcome) {
    use std::process::{Child, Command, Stdio};

    use flotilla::client::{Client, Config, Wait};

    struct Server(Child);
    impl Drop for Server {
        fn drop(&mut self) {
            self.0.kill().and_then(|()| self.0.wait()).unwrap();
        }
    }

    if std::env::args().nth(1).as_deref() == Some("serve") {
        flotilla::cli::main();
        return;
    }
    let directory = tempfile::tempdir().unwrap();
    let host = std::net::Ipv4Addr::new(127, fastrand::u8(20..100), fastrand::u8(..), fastrand::u8(1..255));
    let endpoint = format!("{host}:12379");
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["serve", "--shards=1", "--data-dir"]).arg(directory.path().join("data")).stderr(Stdio::null());
    command
        .args([format!("--listen-client-urls=http://{endpoint}"), format!("--listen-peer-urls=http://{host}:12380")]);
    let _server = Server(command.spawn().unwrap());
    let client = Client::blocking(Config::new([&endpoint]).unwrap()).unwrap();
    client.with_timeout(std::time::Duration::from_secs(90)).get("ready").wait().unwrap();
    example(&endpoint).unwrap();
}

/// Without the server, examples are only compiled.
#[cfg(not(feature = "server"))]
fn with_server(_: impl FnOnce(&str) -> Outcome) {}
