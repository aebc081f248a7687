//! One end of a connection, before and after it is made.

use std::ffi::c_void;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::task::Waker;

use ringwire_ring::Wait;

use crate::bulk::Desk;
use crate::channel::Halves;
use crate::protocol::{Greeting, Verdict};
use crate::wire::{self, Answer, Description, Opener, Refusal};
use crate::worker::{LinkId, Receipts, Terms, block_on};
use crate::{Address, Capabilities, Channel, Config, Error, Hints, Mode, Request, WorkerHandle};

/// One end of a connection.
///
/// Make one for an address and [`connect`](Self::connect) it, or from a [`Request`] and
/// [`accept`](Self::accept) it. In between it can be inspected and configured. Afterwards it is
/// part of a [`Channel`].
///
/// ```no_run
/// use ringwire_endpoint::{ActiveEndpoint, Hints};
///
/// let hints = Hints { domain: Some("mlx5_0".into()), ..Hints::default() };
/// let mut endpoint = ActiveEndpoint::new("verbs://10.0.0.2:7000", &hints)?;
/// endpoint.config_mut().ring_size = 64 << 20;
/// let (sender, receiver) = endpoint.connect(b"shard 7")?.split();
/// # Ok::<(), ringwire_endpoint::Error>(())
/// ```
#[derive(Debug)]
pub struct ActiveEndpoint {
    link: OpenLink,
    config: Config,
    role: Role,
    peer: Address,
    local: Option<Address>,
    peer_data: Vec<u8>,
}

#[derive(Debug)]
enum Role {
    /// With the host's other addresses, last to try first.
    Dialing {
        hints: Hints,
        others: Vec<Address>,
    },
    Accepting(Greeting),
}

/// A link on a worker, released when this is dropped.
#[derive(Debug)]
struct OpenLink {
    worker: WorkerHandle,
    id: LinkId,
    description: Description,
    waker: Waker,
}

impl OpenLink {
    async fn open(worker: WorkerHandle, opener: Opener) -> Result<Self, Error> {
        // Made on the worker, so that the link is released even if no one waits for the answer.
        let handle = worker.clone();
        let own = |(id, description, waker)| Self { worker: handle, id, description, waker };
        worker.ask(|core, responder| responder.answer(core.open(opener).map(own))).await
    }

    async fn start(
        &self,
        greeting: Vec<u8>,
        files: Vec<OwnedFd>,
    ) -> Result<Result<Answer, Refusal>, Error> {
        let id = self.id;
        self.worker
            .ask(move |core, responder| {
                if let Some(link) = core.link(id) {
                    link.start(&greeting, files, responder);
                }
            })
            .await
    }
}

impl Drop for OpenLink {
    fn drop(&mut self) {
        let id = self.id;
        self.worker.post(move |core| core.link(id).into_iter().for_each(|link| link.release()));
    }
}

impl ActiveEndpoint {
    /// Opens an endpoint that will connect to `address`.
    pub fn new(address: impl AsRef<str>, hints: &Hints) -> Result<Self, Error> {
        let mut others = address.as_ref().parse::<Address>()?.resolve()?;
        others.reverse();
        let config = Config::default();
        let (peer, link) =
            block_on(Wait::timeout(config.connect_timeout), dial_next(&mut others, hints))?;
        let role = Role::Dialing { hints: hints.clone(), others };
        Ok(Self { link, config, role, peer, local: None, peer_data: Vec::new() })
    }

    /// Opens an endpoint that will accept `request`, with its listener's [`Config`]. It lives in
    /// `worker`'s domain for the device that the request came in on; any worker will do.
    pub fn from_request(request: Request, worker: &WorkerHandle) -> Result<Self, Error> {
        block_on(
            Wait::timeout(request.config.connect_timeout),
            Self::open_request(request, worker.clone()),
        )
    }

    pub(crate) async fn open_request(
        mut request: Request,
        worker: WorkerHandle,
    ) -> Result<Self, Error> {
        let knock = request.take_knock();
        Ok(Self {
            link: OpenLink::open(worker, Box::new(|site| knock.open(site))).await?,
            config: request.config.clone(),
            role: Role::Accepting(request.greeting),
            peer: request.peer_address().clone(),
            local: None,
            peer_data: request.private_data().to_vec(),
        })
    }

    /// The channel's settings. Once connected, `ring_size` is the one that both sides agreed on.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Changes the settings that connecting or accepting will use.
    pub fn config_mut(&mut self) -> &mut Config {
        &mut self.config
    }

    /// Connects, passing `private_data` to the listener. A host's addresses are tried in turn.
    pub fn connect(self, private_data: &[u8]) -> Result<Channel, Error> {
        block_on(Wait::timeout(self.config.connect_timeout), self.dial(private_data))
    }

    /// Accepts the request that the endpoint was made from, passing `private_data` to the peer.
    pub fn accept(self, private_data: &[u8]) -> Result<Channel, Error> {
        block_on(Wait::timeout(self.config.connect_timeout), self.welcome(private_data))
    }

    async fn dial(mut self, private_data: &[u8]) -> Result<Channel, Error> {
        let answer = loop {
            let greeting = self.greeting(private_data)?;
            let Role::Dialing { hints, others } = &mut self.role else {
                return Err(Error::Setting(
                    "this endpoint came from a request; call `accept`".into(),
                ));
            };
            let error = match self.link.start(greeting, Vec::new()).await {
                Ok(Ok(answer)) => break answer,
                Ok(Err(refusal)) => explain(refusal, &self.peer, self.link.description.mode),
                Err(error) => error,
            };
            if others.is_empty() || !matches!(error, Error::Unreachable { .. }) {
                return Err(error);
            }
            (self.peer, self.link) = dial_next(others, hints).await.map_err(|_| error)?;
        };
        let (theirs, data) = Greeting::decode(&answer.greeting, self.mode())?;
        self.peer_data = data.to_vec();
        self.agree(&theirs);
        let halves = Halves::join(&self.peer, &self.config, &answer.files)?;
        self.establish(halves, answer, &theirs).await
    }

    pub(crate) async fn welcome(mut self, private_data: &[u8]) -> Result<Channel, Error> {
        let Role::Accepting(theirs) = self.role else {
            return Err(Error::Setting(
                "this endpoint was made for an address; call `connect`".into(),
            ));
        };
        let greeting = self.greeting(private_data)?;
        self.agree(&theirs);
        let (halves, files) = Halves::create(&self.peer, &self.config)?;
        match self.link.start(greeting, files).await? {
            Ok(answer) => self.establish(halves, answer, &theirs).await,
            Err(Refusal { cause, .. }) => Err(Error::Unreachable { address: self.peer, cause }),
        }
    }

    fn greeting(&self, private_data: &[u8]) -> Result<Vec<u8>, Error> {
        self.config.validate()?;
        Greeting::new(Verdict::Welcome, self.mode(), &self.config)
            .encode(private_data, self.private_data_max())
    }

    fn agree(&mut self, theirs: &Greeting) {
        self.config.ring_size = self.config.ring_size.next_power_of_two().min(theirs.ring_size);
    }

    async fn establish(
        mut self,
        halves: Halves,
        answer: Answer,
        theirs: &Greeting,
    ) -> Result<Channel, Error> {
        let Halves { ends, rings } = halves;
        let (receipts, desk) =
            (Arc::<Receipts>::default(), Arc::new(Desk::new(self.link.waker.clone())));
        let (config, their_timeout) = (self.config.clone(), theirs.peer_timeout);
        let terms = Terms { config, their_timeout, receipts: receipts.clone(), desk: desk.clone() };
        let id = self.link.id;
        let attached = self.link.worker.ask(move |core, responder| {
            if let Some(link) = core.link(id) {
                responder.answer(link.attach(rings, terms));
            }
        });
        attached.await?;
        let [local, peer] = answer.addresses;
        (self.local, self.peer) = (Some(local), peer);
        Ok(Channel::new(self, ends, receipts, desk))
    }

    /// This side's address, once connected.
    pub fn local_address(&self) -> Option<&Address> {
        self.local.as_ref()
    }

    /// The peer's numeric address.
    pub fn peer_address(&self) -> &Address {
        &self.peer
    }

    /// The private data of the peer's request, or of its answer once connected.
    pub fn peer_private_data(&self) -> &[u8] {
        &self.peer_data
    }

    /// The most private data that this wire carries: 47 bytes on verbs, 248 on the others.
    pub fn private_data_max(&self) -> usize {
        self.link.description.greeting_max.saturating_sub(Greeting::SIZE)
    }

    /// The libfabric provider, or else `local` or `memory`.
    pub fn provider(&self) -> &str {
        &self.link.description.provider
    }

    /// The device or interface of the libfabric domain, where there is one.
    pub fn domain(&self) -> Option<&str> {
        self.link.description.domain.as_deref()
    }

    /// How bytes cross libfabric, where they do.
    pub fn mode(&self) -> Option<Mode> {
        self.link.description.mode
    }

    /// What the provider granted: at least what [`Hints::capabilities`] asked for.
    pub fn capabilities(&self) -> Capabilities {
        self.link.description.capabilities
    }

    /// The worker that serves it.
    pub fn worker(&self) -> &WorkerHandle {
        &self.link.worker
    }

    /// Runs `action` on the worker's thread with libfabric's `struct fid_ep *`, which is valid for
    /// the length of the call. Before connecting, the endpoint is bound and not yet enabled, so
    /// this is the place for `fi_setopt`. It gets `None` on a wire without libfabric, and once the
    /// connection has closed.
    pub fn with_raw_handle<T: Send + 'static>(
        &self,
        action: impl FnOnce(Option<NonNull<c_void>>) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let id = self.link.id;
        let reply = self.link.worker.ask(move |core, responder| {
            let handle = core.link(id).and_then(|link| link.wire.raw_handle());
            // A panic belongs to the caller, not to the worker's other channels.
            responder.answer(Ok(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                action(handle)
            }))));
        });
        let outcome = block_on(Wait::timeout(self.config.connect_timeout), reply)?;
        Ok(outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    }
}

/// Opens a link to the last of `addresses` that has a provider, and removes those that it tried.
async fn dial_next(
    addresses: &mut Vec<Address>,
    hints: &Hints,
) -> Result<(Address, OpenLink), Error> {
    loop {
        let address = addresses.pop().expect("there is an address left");
        let opened = match wire::dial(&address, hints) {
            Ok(opener) => {
                OpenLink::open(WorkerHandle::or_default(hints.worker.as_ref())?, opener).await
            }
            Err(error) => Err(error),
        };
        if opened.is_ok() || addresses.is_empty() {
            return opened.map(|link| (address, link));
        }
    }
}

fn explain(Refusal { greeting, cause }: Refusal, peer: &Address, mode: Option<Mode>) -> Error {
    match Greeting::decode(&greeting, mode) {
        _ if greeting.is_empty() => Error::Unreachable { address: peer.clone(), cause },
        Ok((_, private_data)) => Error::Rejected(private_data.to_vec()),
        Err(error) => error,
    }
}
