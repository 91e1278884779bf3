use lanewire::Context;

const ADD: u16 = 1;

#[tokio::main]
async fn main() -> lanewire::Result<()> {
    let (shared, driver) = Context::new()?.worker()?.share()?;
    // Create the inbox before the driver runs: a message that finds no handler is refused.
    let inbox = shared.serve(ADD)?;
    println!("listening on {}", shared.listen(&place())?);
    tokio::spawn(driver.on_tokio());

    loop {
        let call = inbox.recv().await?;
        // A reply fails if the client has gone, which should not stop the server.
        let _ = call.reply(&[call.args().iter().sum()], b"");
    }
}
