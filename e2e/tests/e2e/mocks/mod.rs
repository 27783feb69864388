//! Parts of a cluster gone bad: a control plane that says what it is told to, forged releases, and stolen keys.

mod control_plane;
mod desk;
mod holder;
mod meddler;
mod signers;
mod stage;

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};

pub(crate) use self::holder::Holder;
pub(crate) use self::meddler::Meddler;
pub(crate) use self::signers::{Signers, head, manifest};
pub(crate) use self::stage::Stage;

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap());
