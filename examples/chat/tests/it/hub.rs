use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::{fs, thread};

use serde_json::json;

use crate::cli::{chat, failure, replies};
use crate::model::Model;

#[derive(Clone, Copy, PartialEq)]
enum Hub {
    Silent,
    CutsWeightsShort,
    Working,
    /// The model needs a token, has been renamed, and keeps its weights on another host.
    Gated,
}

/// Serves a tiny model as the hub would, and gives the address.
fn serve(hub: Arc<Mutex<Hub>>, folder: &std::path::Path) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, folder) = (listener.local_addr().unwrap(), folder.to_owned());
    thread::spawn(move || {
        for mut socket in listener.incoming().map(Result::unwrap) {
            let lines = BufReader::new(&socket).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = request[0].split(' ').nth(1).unwrap();
            let (place, file) = path.rsplit_once('/').unwrap();
            assert!(["/test/tiny/resolve/main", "/renamed", "/storage"].contains(&place));
            if *hub.lock().unwrap() == Hub::Gated
                && let Some(head) = turn_away(&request, place, file, address.port())
            {
                write!(socket, "HTTP/1.1 {head}\r\nContent-Length: 0\r\n").unwrap();
                socket.write_all(b"Connection: close\r\n\r\n").unwrap();
                continue;
            }
            let (status, body) =
                fs::read(folder.join(file)).map_or((404, vec![]), |body| (200, body));
            let sent = match *hub.lock().unwrap() {
                Hub::Silent => continue,
                Hub::CutsWeightsShort if file.ends_with(".safetensors") => body.len() / 2,
                _ => body.len(),
            };
            let length = body.len();
            write!(socket, "HTTP/1.1 {status} X\r\nContent-Length: {length}\r\n").unwrap();
            socket.write_all(&[b"Connection: close\r\n\r\n", &body[..sent]].concat()).unwrap();
        }
    });
    format!("http://{address}")
}

/// How a gated hub answers in place of serving a file. `localhost` stands for the other host.
fn turn_away(request: &[String], place: &str, file: &str, port: u16) -> Option<String> {
    let has_token = request.iter().any(|line| line.ends_with(": Bearer secret"));
    let redirect = |to: String| Some(format!("307 X\r\nLocation: {to}/{file}"));
    match place {
        "/storage" => has_token.then(|| "400 The token has left its host".into()),
        _ if !has_token => Some("401 X".into()),
        "/test/tiny/resolve/main" => redirect("/renamed".into()),
        _ if file.ends_with(".safetensors") => redirect(format!("http://localhost:{port}/storage")),
        _ => None,
    }
}

/// Answers one prompt with the model at `endpoint`, keeping it in `caches`.
fn download_from(endpoint: String, caches: &std::path::Path) -> Command {
    let mut command = chat(&["--model", "test/tiny", "--prompt", "w7 w8", "--max-tokens", "2"]);
    command.env_clear().env("XDG_CACHE_HOME", caches).env("HF_ENDPOINT", endpoint);
    command.envs(std::env::var_os("LD_LIBRARY_PATH").map(|path| ("LD_LIBRARY_PATH", path)));
    command
}

#[test]
fn the_token_follows_a_redirect_within_the_hub_and_no_further() {
    let [served, caches] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    Model::seeded(1).write(served.path());
    let endpoint = serve(Arc::new(Mutex::new(Hub::Gated)), served.path());
    let mut command = download_from(endpoint, caches.path());
    assert_eq!(replies(command.env("HF_TOKEN", "secret"))[0]["prompt_ids"], json!([1, 7, 8]));
}

#[test]
fn a_model_is_downloaded_whole_and_once() {
    let [served, caches] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    Model::seeded(1).write(served.path());
    let hub = Arc::new(Mutex::new(Hub::Silent));
    let mut command = download_from(serve(hub.clone(), served.path()), caches.path());

    for broken in [Hub::Silent, Hub::CutsWeightsShort] {
        *hub.lock().unwrap() = broken;
        assert!(failure(&mut command).contains("If this host is offline, pass --model DIR"));
    }
    for afterwards in [Hub::Working, Hub::Silent] {
        *hub.lock().unwrap() = afterwards;
        assert_eq!(replies(&mut command)[0]["prompt_ids"], json!([1, 7, 8]));
    }
}
