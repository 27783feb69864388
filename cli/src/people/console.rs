//! `limen console`: opening the web console with this login.

use limen_schemas::wire::InviteRequest;
use limen_schemas::wire::console_client::ConsoleClient;

use crate::cluster::Cluster;
use crate::login::{self, Browser};
use crate::output;

pub(super) fn open(no_browser: bool) -> anyhow::Result<()> {
    let login = login::usable()?;
    let cluster = Cluster::with(&login)?;
    let invitation = cluster.call(ConsoleClient::new(cluster.channel()).invite(InviteRequest {}))?;
    let link = format!("https://{}{}", login::address(&login)?.authority(), invitation.target);
    eprintln!("This link signs one browser in as you, within {} s:", invitation.lasts_s);
    output::line(&link)?;
    if let Some(browser) = Browser::find().filter(|_| !no_browser) {
        browser.open(&link);
    }
    Ok(())
}
