//! Thousands of workers in one process. Each joins, follows the control plane and keeps its files with the code that
//! `limen-worker` uses, and holds tunnels to the proxy, but serves no session.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use clap::Parser;
use limen_e2e::{Cluster, Run, within};
use limen_identity::Role;
use limen_identity::tls::Protocol;
use limen_schemas::wire::Answer;
use limen_tunnel::dial::Route;
use limen_tunnel::{Backoff, Member, MemberArgs, Vitals, frame, stream};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;

const TUNNELS: u32 = 2;
const JOINING_AT_ONCE: usize = 8;
const PATIENCE: Duration = Duration::from_mins(15);

/// The workers stop when it is dropped.
pub(crate) struct Swarm {
    pub(crate) token_files: Vec<PathBuf>,
    _runtime: Runtime,
}

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    member: MemberArgs,
}

struct Worker {
    member: Member,
    tunnels: AtomicU32,
}

impl Swarm {
    /// Returns once the control plane has heard that `count` members of the fleet `grant` hold all their tunnels.
    pub(crate) fn start(cluster: &Cluster, grant: &str, count: usize) -> Self {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        // This kind of route ignores `HTTPS_PROXY`, and so stays on loopback.
        let route = Route::to_control_plane(vec![format!("localhost:{}", cluster.proxy_port).parse().unwrap()]);
        let (runtime, token) = (Runtime::new().unwrap(), cluster.token(grant));
        let door = Arc::new(Semaphore::new(JOINING_AT_ONCE));
        let start = |number| {
            let (name, token_file) = (format!("{grant}-{number}"), cluster.path(format!("{grant}/{number}/token")));
            let args = install(&name, &token_file, &token);
            runtime.spawn(run(args, route.clone(), door.clone()));
            token_file
        };
        let token_files = (0..count).map(start).collect();
        within(PATIENCE, "every worker's tunnels", || {
            let listed = cluster.admin(&["components", "--format", "json"]).json();
            let ready = listed.as_array()?.iter().filter(|it| it["grant"] == grant && it["tunnels"] == TUNNELS);
            (ready.count() == count).then_some(())
        });
        Self { token_files, _runtime: runtime }
    }
}

fn install(name: &str, token_file: &Path, token: &str) -> MemberArgs {
    let data_dir = token_file.with_file_name("data");
    fs::create_dir_all(&data_dir).and_then(|()| fs::write(token_file, token)).unwrap();
    let [data_dir, token_file] = [&data_dir, token_file].map(|path| path.to_str().unwrap());
    Flags::parse_from(["limen-worker", "--name", name, "--data-dir", data_dir, "--token-file", token_file]).member
}

async fn run(args: MemberArgs, route: Route, door: Arc<Semaphore>) {
    let turn = door.acquire().await.unwrap();
    let member = Member::start(Role::Worker, args, route, Vec::new()).await.unwrap();
    drop(turn);
    let worker = Arc::new(Worker { member, tunnels: AtomicU32::new(0) });
    for _ in 0..TUNNELS {
        tokio::spawn(worker.clone().keep_tunnel());
    }
    eprintln!("a simulated worker stopped: {:#}", worker.member.run(&*worker).await);
}

impl Worker {
    async fn keep_tunnel(self: Arc<Self>) {
        let mut backoff = Backoff::up_to(Duration::from_secs(10));
        loop {
            self.hold_tunnel().await;
            backoff.wait().await;
        }
    }

    /// Returns when the tunnel fails.
    async fn hold_tunnel(&self) -> Option<()> {
        let mut tls = self.member.route().tls(&self.member.tls(Protocol::Tunnel).ok()?).await.ok()?;
        frame::read::<Answer>(&mut tls).await.ok()?;
        let mut connection = stream::acceptor(stream::MAX_STREAMS).handshake::<_, bytes::Bytes>(tls).await.ok()?;
        self.tunnels.fetch_add(1, Ordering::Relaxed);
        while let Some(Ok(_refused_by_dropping)) = connection.accept().await {}
        self.tunnels.fetch_sub(1, Ordering::Relaxed);
        None
    }
}

impl Vitals for Worker {
    fn tunnels(&self) -> u32 {
        self.tunnels.load(Ordering::Relaxed)
    }
}
