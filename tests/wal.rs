//! `examples/wal.rs` under a hundred random faults. `WAL_SEED` repeats a run's choice of them.

#[path = "../examples/wal.rs"]
mod wal;

use std::collections::HashSet;
use std::fs::{self, File};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use libtest_mimic::{Arguments, Trial};
use ringwire::log::{Lineage, Scanner};
use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};

fn main() {
    if std::env::var_os("WAL_MEMBER").is_some() {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        return wal::main().unwrap();
    }
    let trial = Trial::test("committed_records_survive_a_hundred_faults", || {
        committed_records_survive_a_hundred_faults();
        Ok(())
    });
    libtest_mimic::run(&Arguments::from_args(), vec![trial]).exit();
}

/// Stands between the leader and the followers on tcp, so that their connections can be cut.
#[derive(Clone, Default)]
struct Relay {
    leader: Arc<Mutex<Option<SocketAddr>>>,
    sockets: Arc<Mutex<Vec<TcpStream>>>,
}

impl Relay {
    fn listen(&self) -> String {
        let (listener, relay) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.clone());
        let address = format!("tcp://{}", listener.local_addr().unwrap());
        thread::spawn(move || {
            for follower in listener.incoming().flatten() {
                let leader = *relay.leader.lock().unwrap();
                let Some(leader) = leader.and_then(|it| TcpStream::connect(it).ok()) else {
                    continue;
                };
                for (from, to) in [(&follower, &leader), (&leader, &follower)] {
                    let [mut from, mut to, kept] = [from, to, to].map(|it| it.try_clone().unwrap());
                    to.set_nodelay(true).unwrap();
                    relay.sockets.lock().unwrap().push(kept);
                    thread::spawn(move || {
                        (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both))
                    });
                }
            }
        });
        address
    }

    fn cut(&self) {
        self.sockets.lock().unwrap().drain(..).for_each(|it| _ = it.shutdown(Shutdown::Both));
    }
}

struct Member {
    directory: PathBuf,
    arguments: Vec<String>,
    process: Option<Child>,
    is_frozen: bool,
}

impl Member {
    fn start(&mut self) {
        let output = File::options().create(true).append(true).open(self.directory.join("output"));
        let mut command = Command::new(std::env::current_exe().unwrap());
        command
            .env("WAL_MEMBER", "1")
            .arg(&self.arguments[0])
            .arg(&self.directory)
            .args(&self.arguments[1..]);
        self.process = Some(command.stdin(Stdio::piped()).stdout(output.unwrap()).spawn().unwrap());
    }

    /// What follows `word` in each line that it has printed, in all its runs.
    fn said(&self, word: &str) -> Vec<String> {
        let output = fs::read_to_string(self.directory.join("output")).unwrap();
        let lines = output.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        lines.filter_map(|line| Some(line.strip_prefix(word)?.into())).collect()
    }

    fn freeze_or_thaw(&mut self) {
        let Some(process) = &self.process else { return };
        self.is_frozen = !self.is_frozen;
        kill_process(
            Pid::from_child(process),
            if self.is_frozen { Signal::STOP } else { Signal::CONT },
        )
        .unwrap();
    }

    fn kill(&mut self) {
        let Some(mut process) = self.process.take() else { return };
        let ended = process.try_wait().unwrap();
        (_, _, self.is_frozen) = (process.kill(), process.wait(), false);
        assert!(ended.is_none() || thread::panicking(), "{:?} ended by itself", self.directory);
    }

    /// Does to its unsynced bytes what a power cut might.
    fn lose_power(&mut self, random: &mut fastrand::Rng) {
        self.kill();
        let Ok(file) = File::options().write(true).open(self.directory.join("log")) else { return };
        let len = file.metadata().unwrap().len();
        let synced = self.said("synced ").last().map_or(0, |it| it.parse().unwrap()).min(len);
        let from = if random.bool() { synced } else { random.u64(synced..=len) };
        match random.u8(..3) {
            0 => file.set_len(from),
            1 => file.write_all_at(&[0; 512], from),
            _ => file.write_all_at(&[random.u8(..); 5000], from),
        }
        .unwrap();
    }

    /// Its valid bytes, and their records' positions and keys.
    fn stored(&self) -> (Vec<u8>, HashSet<String>) {
        let lineage =
            Lineage::from_bytes(&fs::read(self.directory.join("lineage")).unwrap()).unwrap();
        let bytes = fs::read(self.directory.join("log")).unwrap();
        let describe = |(position, record): (u64, &[u8])| {
            format!("{position} {}", str::from_utf8(record).unwrap().trim_end())
        };
        let records = Scanner::new(&lineage, 0, &bytes).records().map(describe).collect();
        (bytes, records)
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.kill();
    }
}

fn until<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        thread::sleep(Duration::from_millis(5));
    }
}

fn start_leader(leader: &mut Member, relay: &Relay) {
    let runs = leader.said("listening tcp://").len();
    leader.start();
    let address = until("the leader", || leader.said("listening tcp://").get(runs).cloned());
    *relay.leader.lock().unwrap() = Some(address.parse().unwrap());
}

fn revive(members: &mut [Member], relay: &Relay, number: usize) {
    match &mut members[number] {
        member if member.is_frozen => member.freeze_or_thaw(),
        member if member.process.is_some() => {}
        leader if number == 0 => start_leader(leader, relay),
        follower => follower.start(),
    }
}

fn wait_for_a_commit(leader: &Member) {
    let before = leader.said("committed ").len();
    until("a commit", || (leader.said("committed ").len() > before).then_some(()));
}

fn committed_records_survive_a_hundred_faults() {
    let seed =
        std::env::var("WAL_SEED").map_or_else(|_| fastrand::u64(..), |it| it.parse().unwrap());
    let root =
        PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(format!("wal-{}", std::process::id()));
    println!("WAL_SEED={seed}, in {root:?}");
    let (mut random, relay) = (fastrand::Rng::with_seed(seed), Relay::default());
    let (local, tcp) = (format!("local://wal-{}", std::process::id()), relay.listen());
    let roles = [
        ["lead", &local, "tcp://127.0.0.1:0"],
        ["follow", &local, "1"],
        ["follow", &tcp, "2"],
        ["follow", &tcp, "3"],
    ];
    let member = |(number, arguments): (usize, [&str; 3])| {
        let directory = root.join(number.to_string());
        fs::create_dir_all(&directory).unwrap();
        File::create(directory.join("output")).unwrap();
        Member {
            directory,
            arguments: arguments.map(String::from).into(),
            process: None,
            is_frozen: false,
        }
    };
    let mut members: Vec<_> = roles.into_iter().enumerate().map(member).collect();

    for fault in 0..100 {
        // Some of the last faults outlast this one, and now and then none does.
        let all_revive = fault % 10 == 0;
        (0..4)
            .filter(|_| all_revive || random.u8(..3) > 0)
            .for_each(|it| revive(&mut members, &relay, it));
        if all_revive {
            wait_for_a_commit(&members[0]);
        }
        thread::sleep(Duration::from_millis(random.u64(..150)));
        let member = &mut members[random.usize(..4)];
        match random.u8(..5) {
            0 => member.kill(),
            1 | 2 => member.lose_power(&mut random),
            3 => member.freeze_or_thaw(),
            _ => relay.cut(),
        }
        thread::sleep(Duration::from_millis(random.u64(..150)));
    }

    (0..4).for_each(|number| revive(&mut members, &relay, number));
    wait_for_a_commit(&members[0]);
    members.iter_mut().for_each(Member::kill);
    members.iter_mut().for_each(|member| member.lose_power(&mut random));
    let (committed, disks) =
        (members[0].said("committed "), members.iter().map(|it| it.stored().1).collect::<Vec<_>>());
    for record in &committed {
        let copies = disks.iter().filter(|disk| disk.contains(record)).count();
        assert!(copies >= 2, "record {record} was reported committed, and is on {copies} disks");
    }

    (0..4).for_each(|number| revive(&mut members, &relay, number));
    wait_for_a_commit(&members[0]);
    drop(members[0].process.as_mut().unwrap().stdin.take());
    for member in &mut members {
        assert!(
            until("an exit", || member.process.as_mut().unwrap().try_wait().unwrap()).success()
        );
        member.process = None;
    }
    let (bytes, records) = members[0].stored();
    assert!(members[0].said("committed ").iter().all(|record| records.contains(record)));
    assert!(members[1..].iter().all(|member| member.stored().0 == bytes), "the files differ");
    let events = ["Joined", "CaughtUp", "Detached", "Failed"]
        .map(|it| (it, members[0].said(&format!("event {it}")).len()));
    println!("{} records in {} bytes; {events:?}", committed.len(), bytes.len());
    assert!(events[1].1 > 0, "no follower had to catch up");
    fs::remove_dir_all(root).unwrap();
}
