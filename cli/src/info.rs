//! `ringwire info`.

use std::io::{self, Write};

use anyhow::Result;
use ringwire::mr::Mirror;
use ringwire::{Backing, Capabilities, Config, Offer, Provider};
use ringwire_cli::show_size;
use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};

struct Machine {
    libfabric: Option<String>,
    is_direct: Option<bool>,
    providers: Vec<Provider>,
    hugepages_total: u64,
    hugepages_free: u64,
    ring_backing: Backing,
    /// In bytes; `None` is unlimited.
    locked_memory: Option<u64>,
    advice: Vec<String>,
}

fn hugepages(count: &str) -> u64 {
    let text =
        std::fs::read_to_string(format!("/sys/kernel/mm/hugepages/hugepages-2048kB/{count}"));
    text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}

fn inspect() -> Result<Machine> {
    let config = Config::default();
    let version = ringwire::libfabric_version();
    let providers = ringwire::providers().unwrap_or_default();
    let ring_backing = Mirror::new(config.ring_size, config.pages)?.0.backing();
    let locked_memory = getrlimit(Resource::Memlock).current;
    // Each of a channel's rings is registered in both of its views.
    let locked_per_channel = 4 * config.ring_size;
    let lacks = |name| version.is_ok() && !providers.iter().any(|it| it.name == name);
    let advice = [
        version.as_ref().err().map(ToString::to_string),
        lacks("tcp").then(|| "libfabric has no tcp provider; unset FI_PROVIDER, or install a build with one".into()),
        lacks("verbs").then(|| "verbs:// needs an RDMA device, and its driver (`apt install ibverbs-providers`)".into()),
        (ring_backing == Backing::Plain)
            .then(|| "rings get plain pages; reserve hugepages with `sysctl vm.nr_hugepages=256`".into()),
        locked_memory.filter(|&limit| limit < 16 * locked_per_channel as u64).map(|_| {
            let each = show_size(locked_per_channel);
            format!("on verbs:// a default channel locks {each}; raise the limit with `ulimit -l unlimited`")
        }),
    ];
    Ok(Machine {
        libfabric: version.ok().map(|(major, minor)| format!("{major}.{minor}")),
        is_direct: ringwire::libfabric_is_direct().ok(),
        providers,
        hugepages_total: hugepages("nr_hugepages"),
        hugepages_free: hugepages("free_hugepages"),
        ring_backing,
        locked_memory,
        advice: advice.into_iter().flatten().collect(),
    })
}

fn features(offer: &Offer) -> [(&'static str, bool); 4] {
    [
        ("multicast", offer.capabilities.contains(Capabilities::MULTICAST)),
        ("shared_receive", offer.has_shared_receive),
        ("one_sided", offer.capabilities.contains(Capabilities::RMA)),
        ("wait_descriptor", offer.has_wait_descriptor),
    ]
}

fn offer_as_json(offer: &Offer) -> Value {
    let mut object = json!({
        "type": offer.endpoint_type.to_string(),
        "ordering": offer.ordering,
        "message_size_max": offer.message_size_max,
        "inject_size_max": offer.inject_size_max,
    });
    features(offer).into_iter().for_each(|(name, has)| object[name] = has.into());
    object
}

fn offer_as_text(offer: &Offer) -> String {
    let had = features(offer).into_iter().filter(|&(_, has)| has);
    let had: String = had.map(|(name, _)| name.replace('_', " ") + ", ").collect();
    let ordering = match &offer.ordering[..] {
        [] => "unordered".into(),
        kept => format!("orders {}", kept.join(" ")),
    };
    let largest = match offer.message_size_max {
        size if size >= isize::MAX as usize => "any size".into(),
        size => format!("up to {}", show_size(size)),
    };
    let inject = show_size(offer.inject_size_max);
    format!("{:16}{had}{ordering}, {largest}, injects {inject}", offer.endpoint_type)
}

pub fn run(json: bool) -> Result<()> {
    let (machine, mut out) = (inspect()?, io::stdout());
    let Machine { hugepages_total: total, hugepages_free: free, ring_backing, .. } = machine;
    if json {
        let provider = |it: &Provider| {
            let endpoints: Vec<_> = it.offers.iter().map(offer_as_json).collect();
            json!({ "name": it.name, "domains": it.domains, "addresses": it.addresses, "endpoints": endpoints })
        };
        let report = json!({
            "libfabric": machine.libfabric,
            "direct": machine.is_direct,
            "providers": machine.providers.iter().map(provider).collect::<Vec<_>>(),
            "hugepages": { "reserved": total, "free": free, "ring_backing": ring_backing.to_string() },
            "locked_memory_limit": machine.locked_memory,
            "advice": machine.advice,
        });
        return Ok(writeln!(out, "{report}")?);
    }
    let build = match machine.is_direct {
        Some(true) => ", a direct (single-provider) build",
        Some(false) => ", not a direct build",
        None => "",
    };
    writeln!(out, "libfabric      {}{build}", machine.libfabric.as_deref().unwrap_or("not found"))?;
    for (index, Provider { name, domains, offers, .. }) in machine.providers.iter().enumerate() {
        writeln!(
            out,
            "{:15}{name} ({})",
            if index == 0 { "providers" } else { "" },
            domains.join(", ")
        )?;
        offers.iter().try_for_each(|offer| writeln!(out, "{:17}{}", "", offer_as_text(offer)))?;
    }
    writeln!(out, "hugepages      {free} of {total} reserved are free; rings get {ring_backing}")?;
    let locked =
        machine.locked_memory.map_or("unlimited".into(), |limit| show_size(limit as usize));
    writeln!(out, "locked memory  {locked}")?;
    machine.advice.iter().try_for_each(|advice| Ok(writeln!(out, "note: {advice}")?))
}
