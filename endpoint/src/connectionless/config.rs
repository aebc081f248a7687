use std::time::Duration;

use ringwire_mr::{Mirror, Pool};

use crate::{Config, Error, Hints};

/// A connectionless endpoint's settings.
#[derive(Clone, Debug)]
pub struct EndpointConfig {
    /// The budget for what has arrived and is not yet dropped, whatever the number of senders: 4 MiB
    /// by default, from 256 KiB to 1 GiB, rounded up to a power of two. A message can take an eighth of
    /// it, less 8 bytes.
    pub inbox_size: usize,
    /// The ring for each peer that is sent to: 256 KiB by default, from 4 KiB, rounded likewise. A
    /// message can take half of it, less 8 bytes.
    pub ring_size: usize,
    /// How many peers it keeps track of: 4,096 by default, and a million at most.
    pub peers_max: usize,
    /// How long a peer may say nothing while messages wait for it: 10 s by default, at least 50 ms,
    /// or `None` for ever. A peer whose inbox is full still answers.
    pub peer_timeout: Option<Duration>,
    /// How long messages may wait for a peer with none being delivered. By default, for ever.
    pub delivery_timeout: Option<Duration>,
    /// How long a silent peer is remembered, if nothing has a handle to it. 60 s by default, and at
    /// least 200 ms.
    pub forget_after: Duration,
    /// How long an endpoint that has been dropped goes on delivering, and so how long it can delay
    /// the process's exit. 10 s by default.
    pub linger: Duration,
    /// The pool for its rings and buffers; by default, [`Pool::global`].
    pub pool: Option<Pool>,
    /// Its worker, provider and device.
    pub hints: Hints,
}

impl Default for EndpointConfig {
    fn default() -> Self {
        let Config { peer_timeout, linger, .. } = Config::default();
        Self {
            inbox_size: 4 << 20,
            ring_size: 256 << 10,
            peers_max: 4096,
            peer_timeout,
            delivery_timeout: None,
            forget_after: Duration::from_secs(60),
            linger,
            pool: None,
            hints: Hints::default(),
        }
    }
}

impl EndpointConfig {
    pub(super) fn validate(&self) -> Result<(), Error> {
        let checks = [
            (
                (256 << 10..=Mirror::CAPACITY_MAX).contains(&self.inbox_size),
                "`inbox_size` of 256 KiB to 1 GiB",
            ),
            (
                (4 << 10..=Mirror::CAPACITY_MAX / 4).contains(&self.ring_size),
                "`ring_size` of 4 KiB to 256 MiB",
            ),
            ((1..=1 << 20).contains(&self.peers_max), "`peers_max` of 1 to 1,048,576"),
            (
                self.peer_timeout.is_none_or(|it| it >= Config::PEER_TIMEOUT_MIN),
                "`peer_timeout` of at least 50 ms, or `None`",
            ),
            (self.forget_after >= Duration::from_millis(200), "`forget_after` of at least 200 ms"),
        ];
        match checks.into_iter().find(|(is_met, _)| !is_met) {
            Some((_, remedy)) => Err(Error::Setting(format!(
                "an `EndpointConfig` is out of range; choose a {remedy}"
            ))),
            None => Ok(()),
        }
    }
}
