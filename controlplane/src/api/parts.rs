//! Parts that were just read. After a release a whole fleet asks for the same few, and the database is asked once.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use limen_schemas::wire::Part;
use limen_snapshot::Digest;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::Result;

/// So that it holds little but the live release's, and a damaged row is not served after its repair.
const LIFE: Duration = Duration::from_secs(5);

#[derive(Clone, Default)]
pub(crate) struct PartCache(Arc<Mutex<HashMap<Digest, (Instant, Part)>>>);

impl PartCache {
    pub(super) async fn part(&self, digest: Digest, read: impl Future<Output = Result<Part>>) -> Result<Part> {
        let is_fresh = |(read_at, _): &(Instant, Part)| read_at.elapsed() < LIFE;
        let mut parts = self.0.lock().await;
        if let Some((_, part)) = parts.get(&digest).filter(|held| is_fresh(held)) {
            return Ok(part.clone());
        }
        parts.retain(|_, held| is_fresh(held));
        let part = read.await?;
        parts.insert(digest, (Instant::now(), part.clone()));
        Ok(part)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_part_is_read_again_only_after_a_while() {
        let cache = PartCache::default();
        let ask = async |stored: &'static [u8]| {
            let read = async { Ok(Part { zstd: stored.into(), ..Part::default() }) };
            cache.part(Digest::of(b""), read).await.unwrap().zstd
        };
        assert_eq!([ask(b"damaged").await, ask(b"repaired").await], [&b"damaged"[..]; 2]);
        tokio::time::sleep(LIFE).await;
        assert_eq!(ask(b"repaired").await, &b"repaired"[..]);
    }
}
