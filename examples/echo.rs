//! A server and a client in one program: `cargo run --example echo [URL]`.

use std::error::Error;

use ringwire::RecvError;

fn main() -> Result<(), Box<dyn Error + Send + Sync>> {
    let url = std::env::args().nth(1).unwrap_or(format!("local://echo-{}", std::process::id()));
    let listener = ringwire::listen(url)?;
    let address = listener.address().clone();
    let server = std::thread::spawn(move || -> Result<(), Box<dyn Error + Send + Sync>> {
        let (mut sender, mut receiver) = listener.accept()?;
        loop {
            match receiver.recv() {
                Ok(message) => sender.send(&message)?,
                Err(RecvError::Ended) => return Ok(sender.close()?),
                Err(error) => return Err(error.into()),
            };
        }
    });

    let (mut sender, mut receiver) = ringwire::connect(&address)?;
    for number in 0..1000u64 {
        let mut slot = sender.reserve(8)?;
        slot.copy_from_slice(&number.to_le_bytes());
        slot.commit();
        assert_eq!(*receiver.recv()?, number.to_le_bytes());
    }
    sender.close()?;
    server.join().expect("the server panicked")?;
    println!("1000 messages came back over {address}");
    Ok(())
}
