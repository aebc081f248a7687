/// Where to listen: on loopback if the first argument is `tcp`, else on shared memory.
pub fn url() -> String {
    match std::env::args().nth(1).as_deref() {
        Some("tcp") => "tcp://127.0.0.1:0".into(),
        _ => format!("local://example-{}", std::process::id()),
    }
}
