//! Reliable messages to and from any number of peers, with no connections to manage.
//!
//! Bind an address, and send to a peer knowing only its own. Every message comes with its sender.
//! Messages arrive whole, once and in order for each sender; one that does not fit the receiver's
//! inbox holds its sender back until it does. If delivery fails, [`Undelivered`] says what became
//! of each message.
//!
//! ```
//! use ringwire_endpoint::connectionless::{Endpoint, EndpointConfig};
//!
//! let config = EndpointConfig::default();
//! let (server, mut requests) = Endpoint::bind("tcp://127.0.0.1:0", &config)?;
//! let (client, mut replies) = Endpoint::bind("tcp://127.0.0.1:0", &config)?;
//!
//! client.send_to(server.address(), b"hello")?;
//! let (request, sender) = requests.recv()?;
//! assert_eq!(sender.address(), client.address());
//! sender.send(&request.to_ascii_uppercase())?;
//! assert_eq!(&*replies.recv()?.0, b"HELLO");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod config;
mod directory;
mod endpoint;
mod error;
mod peer;

pub use config::EndpointConfig;
pub(crate) use directory::Directory;
pub use endpoint::{Endpoint, Inbox};
pub use error::{Cause, DeliveryError, Fate, Undelivered};
pub use peer::Peer;
