//! Answers each message with the same text in capitals.
//!
//! `LANEWIRE_SECRET=sesame target/release/examples/server 127.0.0.1:7000`

use lanewire::Flow;

fn main() -> lanewire::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7000".into());
    let mut worker = lanewire::Context::new()?.worker()?;
    println!("listening on {}", worker.listen(&address)?);
    loop {
        let (status, text) = worker.recv_payload(0)?;
        // A blocking send would wait for a client that does not read, and keep all the others waiting too.
        match worker.try_send(status.source(), 0, &text.to_ascii_uppercase()) {
            Ok(Flow::Accepted) => {}
            Ok(Flow::Full) => {
                eprintln!("{:?} does not read its answers, and gets none to this message", status.source())
            }
            Err(error) => eprintln!("{error}"),
        }
    }
}
