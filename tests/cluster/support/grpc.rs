//! A gRPC client on a bare socket, which takes only as much of its replies as it is told to.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
const SETTINGS: u8 = 4;
const WINDOW_UPDATE: u8 = 8;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const FRAME_HEAD_BYTES: usize = 9;
const WINDOW_BYTES: u32 = 1 << 30;
const QUIET: Duration = Duration::from_millis(100);

pub struct Frame {
    pub kind: u8,
    pub is_last: bool,
    pub stream: u32,
    pub payload: Vec<u8>,
}

pub struct Grpc {
    socket: TcpStream,
    calls: u32,
    unread: Vec<u8>,
}

fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    [&(payload.len() as u32).to_be_bytes()[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&[bytes.len() as u8], bytes].concat()
}

impl Grpc {
    /// Each call may be sent `stream_window_bytes` of its reply.
    pub fn connect(address: SocketAddr, stream_window_bytes: u32) -> Self {
        let mut socket = TcpStream::connect(address).unwrap();
        socket.set_read_timeout(Some(QUIET)).unwrap();
        let settings = frame(SETTINGS, 0, 0, &[&[0, 4], &stream_window_bytes.to_be_bytes()[..]].concat());
        let window = frame(WINDOW_UPDATE, 0, 0, &WINDOW_BYTES.to_be_bytes());
        socket.write_all(&[&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], &settings, &window].concat()).unwrap();
        Self { socket, calls: 0, unread: Vec::new() }
    }

    /// Starts `count` calls of a range.
    pub fn ask(&mut self, key: &[u8], end: &[u8], count: u32) {
        let message = [vec![0x0a], with_length(key), vec![0x12], with_length(end)].concat();
        self.call("/etcdserverpb.KV/Range", &message, count);
    }

    /// Starts `count` calls, each with a lease of its own, that want one lock.
    pub fn lock(&mut self, count: u32) {
        self.call("/v3lockpb.Lock/Lock", &[vec![0x0a], with_length(b"lock")].concat(), count);
    }

    pub fn put(&mut self, key: &[u8], count: u32) {
        self.call("/etcdserverpb.KV/Put", &[vec![0x0a], with_length(key)].concat(), count);
    }

    /// Starts `count` grants of a lease for two minutes.
    pub fn grant(&mut self, count: u32) {
        self.call("/etcdserverpb.Lease/LeaseGrant", &[0x08, 120], count);
    }

    pub fn snapshot(&mut self) {
        self.call("/etcdserverpb.Maintenance/Snapshot", &[], 1);
    }

    /// Starts a watch of a span, with the previous values.
    pub fn watch(&mut self, key: &[u8], end: &[u8]) {
        let create = [vec![0x0a], with_length(key), vec![0x12], with_length(end), vec![0x30, 1]].concat();
        self.call("/etcdserverpb.Watch/Watch", &[vec![0x0a], with_length(&create)].concat(), 1);
    }

    fn call(&mut self, path: &str, message: &[u8], count: u32) {
        let fields = [
            (":method", "POST"),
            (":scheme", "http"),
            (":path", path),
            (":authority", "test"),
            ("content-type", "application/grpc"),
        ];

        let field =
            |(name, value): (&str, &str)| [vec![0], with_length(name.as_bytes()), with_length(value.as_bytes())];
        let head = fields.map(field).as_flattened().concat();
        let body = [vec![0; 4], with_length(message)].concat();
        let streams = (self.calls..self.calls + count).map(|call| 2 * call + 1);
        let calls = streams.flat_map(|id| [frame(HEADERS, END_HEADERS, id, &head), frame(DATA, END_STREAM, id, &body)]);
        // A node that is full may have closed the connection.
        self.socket.write_all(&calls.flatten().collect::<Vec<_>>()).ok();
        self.calls += count;
    }

    /// Lets one more byte of the first reply come, so that the server doesn't give up on the connection.
    pub fn take_a_byte(&mut self) {
        self.socket.write_all(&frame(WINDOW_UPDATE, 0, 1, &1u32.to_be_bytes())).unwrap();
    }

    /// The next frame of any call, or `None` if the server is quiet for a moment.
    pub fn receive(&mut self) -> Option<Frame> {
        loop {
            if let Some(&[high, middle, low, kind, flags, ref stream @ ..]) =
                self.unread.first_chunk::<FRAME_HEAD_BYTES>()
                && let end = FRAME_HEAD_BYTES + u32::from_be_bytes([0, high, middle, low]) as usize
                && end <= self.unread.len()
            {
                let (stream, payload) = (u32::from_be_bytes(*stream), self.unread[FRAME_HEAD_BYTES..end].to_vec());
                self.unread.drain(..end);
                if stream != 0 {
                    return Some(Frame { kind, is_last: flags & END_STREAM != 0, stream, payload });
                }
                continue;
            }
            let mut buffer = [0; 1 << 16];
            match self.socket.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
                read => {
                    let length = read.ok().filter(|&length| length > 0).expect("the connection is open");
                    self.unread.extend_from_slice(&buffer[..length]);
                }
            }
        }
    }
}
