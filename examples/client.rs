//! Sends a text to the `server` example, and prints its answer.
//!
//! `LANEWIRE_SECRET=sesame target/release/examples/client 127.0.0.1:7000 hello`

fn main() -> lanewire::Result<()> {
    let address = std::env::args().nth(1).unwrap_or("127.0.0.1:7000".into());
    let text = std::env::args().nth(2).unwrap_or("hello".into());
    let mut worker = lanewire::Context::new()?.worker()?;
    let server = worker.dial(&address)?;
    worker.send(server, 0, text.as_bytes())?;
    let (_, answer) = worker.recv_payload(lanewire::Filter::tag(0).source(server))?;
    println!("{}", String::from_utf8_lossy(&answer));
    worker.close()
}
