//! Answers each message with the same text in capitals.
//!
//! `LANEWIRE_SECRET=sesame target/release/examples/server 127.0.0.1:7000`

fn main() -> lanewire::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7000".into());
    let mut worker = lanewire::Context::new()?.worker()?;
    println!("listening on {}", worker.listen(&address)?);
    loop {
        let (status, text) = worker.recv_payload(0)?;
        if let Err(error) = worker.send(status.source(), 0, &text.to_ascii_uppercase()) {
            eprintln!("{error}");
        }
    }
}
