//! A hub and an index of wheels on the loopback address, which can be told to misbehave.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use percent_encoding::percent_decode_str;
use serde_json::json;
use sha2::{Digest, Sha256};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What goes wrong with one answer that has a body of more than a megabyte.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    None,
    /// The connection closes after this many bytes.
    Cut(usize),
    IgnoreRange,
    /// The answer starts 1,000 bytes before the range.
    WidenRange,
    /// The answer is this status line, with any headers after it.
    Status(&'static str),
    FlipByte,
}

#[derive(Default)]
pub struct State {
    files: BTreeMap<String, Arc<Vec<u8>>>,
    /// Paths, and the `Location` that each is answered with.
    pub redirects: BTreeMap<String, String>,
    pub faults: VecDeque<Fault>,
    /// The status lines with which the next requests of any kind are answered.
    pub outages: VecDeque<&'static str>,
    /// As on some mirrors, no file is found under its commit.
    pub knows_only_branches: bool,
    pub token: Option<&'static str>,
    /// The method, path and first byte of each request.
    pub requests: Vec<(String, String, usize)>,
}

pub struct Server {
    pub address: String,
    state: Arc<Mutex<State>>,
}

impl Server {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { address: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let state = server.state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                // A client that hangs up is no fault of the server's.
                thread::spawn(move || answer(stream, &state).ok());
            }
        });
        server
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn add(&self, path: &str, content: impl Into<Vec<u8>>) {
        self.state().files.insert(path.into(), Arc::new(content.into()));
    }

    /// A project's page on the index, and its one wheel. Every file in that can be run.
    pub fn add_wheel(&self, project: &str, version: &str, files: &[(&str, &str)]) {
        let mut wheel = zip::ZipWriter::new(io::Cursor::new(Vec::new()));
        for (name, content) in files {
            wheel.start_file(*name, zip::write::SimpleFileOptions::default().unix_permissions(0o755)).unwrap();
            wheel.write_all(content.as_bytes()).unwrap();
        }
        let name = format!("{}-{version}-py3-none-linux_x86_64.whl", project.replace('-', "_"));
        self.add(&format!("/{project}/"), format!("<a href=\"../{name}\">it</a>"));
        self.add(&format!("/{name}"), wheel.finish().unwrap().into_inner());
    }

    pub fn add_repository(&self, name: &str, files: &[(&str, &[u8])]) {
        let siblings: Vec<_> = files.iter().map(|(file, _)| json!({"rfilename": file})).collect();
        self.add(&format!("/api/models/{name}"), json!({"siblings": siblings}).to_string());
        files.iter().for_each(|(file, content)| self.add(&format!("/{name}/resolve/main/{file}"), *content));
    }
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let lines: Vec<_> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let request_line = Vec::from_iter(lines.first().map_or("", String::as_str).split(' '));
    let [method, path, _] = request_line[..] else { return Ok(()) };
    let header = |name: &str| lines.iter().find_map(|line| line.to_lowercase().strip_prefix(name).map(str::to_owned));
    let start: usize = header("range: bytes=").map_or(0, |range| range.trim_end_matches('-').parse().unwrap());

    let mut state = state.lock().unwrap();
    state.requests.push((method.into(), path.into(), start));
    let mut no_body = |status| write!(stream, "HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n");
    let on_branch = path.replace(COMMIT, if state.knows_only_branches { COMMIT } else { "main" });
    let path = &*percent_decode_str(&on_branch).decode_utf8_lossy();
    if let Some(status) = state.outages.pop_front() {
        return no_body(status.into());
    } else if state.token.is_some_and(|token| header("authorization: bearer ").as_deref() != Some(token)) {
        return no_body("401 Unauthorized".into());
    } else if let Some(location) = state.redirects.get(path) {
        return no_body(format!("302 Found\r\nLocation: {location}"));
    }
    let Some(file) = state.files.get(path).cloned() else { return no_body("404 Not Found".into()) };
    let fault = (method == "GET" && file.len() > 1 << 20).then(|| state.faults.pop_front()).flatten();
    drop(state);

    let start = match fault {
        Some(Fault::Status(status)) => return no_body(status.into()),
        Some(Fault::IgnoreRange) => 0,
        Some(Fault::WidenRange) => start - 1000,
        _ => start,
    };
    let mut body = file[start..].to_vec();
    let length = file.len();
    let status = match start {
        0 => "200 OK".into(),
        _ => format!("206 Partial Content\r\nContent-Range: bytes {start}-{}/{length}", length - 1),
    };
    write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n", body.len())?;
    if method == "HEAD" {
        return write!(stream, "X-Repo-Commit: {COMMIT}\r\nETag: \"{}\"\r\n\r\n", hex::encode(Sha256::digest(&*file)));
    }
    match fault {
        Some(Fault::Cut(bytes)) => body.truncate(bytes),
        Some(Fault::FlipByte) => *body.last_mut().unwrap() ^= 1,
        _ => {}
    }
    stream.write_all(&[b"\r\n", &body[..]].concat())
}
