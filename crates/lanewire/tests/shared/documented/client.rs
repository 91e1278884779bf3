use lanewire::{Active, Context};

const ADD: u16 = 1;

#[tokio::main]
async fn main() -> lanewire::Result<()> {
    let (shared, driver) = Context::new()?.worker()?.share()?;
    tokio::spawn(driver.on_tokio());

    let server = shared.dial(&place()).await?;
    let reply = shared.call(server, Active::handler(ADD).args(&[2, 3]), b"").await?;
    println!("2 + 3 = {}", reply.args()[0]);
    shared.close().await
}
