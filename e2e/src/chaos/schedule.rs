//! What goes wrong, and in which order: a pure function of the seed.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;

/// Deals every harm to every role once.
pub(super) const ROUNDS_A_DECK: usize = Role::ALL.len() * Harm::ALL.len() / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Database,
    ControlPlane,
    Proxy,
    Worker,
}

/// A role, and which of those that have it, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Part(pub(super) Role, pub(super) usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Harm {
    Kill,
    Pause,
    Partition,
    FillDisk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Fault {
    pub(super) harm: Harm,
    pub(super) part: Part,
    /// The other side of a partition. Without one, the part hears nobody.
    pub(super) from: Option<Part>,
}

/// Two parts suffer together, and are then mended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Round {
    pub(super) faults: [Fault; 2],
    pub(super) lasts: Duration,
}

impl Role {
    pub(super) const ALL: [Self; 4] = [Self::Database, Self::ControlPlane, Self::Proxy, Self::Worker];

    pub(super) fn parts(self) -> impl ExactSizeIterator<Item = Part> {
        let count = match self {
            Self::Database => 1,
            Self::ControlPlane | Self::Proxy => 2,
            Self::Worker => 3,
        };
        (1..count + 1).map(move |number| Part(self, number))
    }
}

impl Harm {
    pub(super) const ALL: [Self; 4] = [Self::Kill, Self::Pause, Self::Partition, Self::FillDisk];
}

/// Rounds without end. Most last a few seconds, and one in five up to `longest`.
pub(super) fn rounds(seed: u64, longest: Duration) -> impl Iterator<Item = Round> {
    let mut random = Rng::with_seed(seed);
    std::iter::repeat_with(move || deal(&mut random, longest)).flatten()
}

fn deal(random: &mut Rng, longest: Duration) -> Vec<Round> {
    let mut deck: Vec<_> = Role::ALL.into_iter().flat_map(|role| Harm::ALL.map(|harm| (role, harm))).collect();
    loop {
        random.shuffle(&mut deck);
        let rounds: Vec<_> = (deck.as_chunks().0.iter())
            .map(|pair| {
                let most = if random.u8(..5) == 0 { longest } else { longest.min(Duration::from_secs(6)) };
                let lasts = Duration::from_millis(random.u64(1000..=most.as_millis() as u64));
                Round { faults: pair.map(|(role, harm)| draw(random, role, harm)), lasts }
            })
            .collect();
        if rounds.iter().all(|Round { faults: [one, other], .. }| one.part != other.part) {
            return rounds;
        }
    }
}

fn draw(random: &mut Rng, role: Role, harm: Harm) -> Fault {
    let neighbours = match role {
        Role::Database | Role::Proxy => Some(Role::ControlPlane),
        Role::ControlPlane => Some(Role::Database),
        // It reaches the proxies only through the balancer.
        Role::Worker => None,
    };
    let from = neighbours.filter(|_| harm == Harm::Partition && random.bool()).and_then(|it| random.choice(it.parts()));
    Fault { harm, part: random.choice(role.parts()).unwrap(), from }
}

impl fmt::Display for Part {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self(Role::Database, _) => write!(f, "database"),
            Self(Role::ControlPlane, number) => write!(f, "control-plane-{number}"),
            Self(Role::Proxy, number) => write!(f, "proxy-{number}"),
            Self(Role::Worker, number) => write!(f, "worker-{number}"),
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { harm, part, from } = self;
        match (harm, from) {
            (Harm::Kill, _) => write!(f, "kill {part}"),
            (Harm::Pause, _) => write!(f, "pause {part}"),
            (Harm::Partition, Some(other)) => write!(f, "cut {part} from {other}"),
            (Harm::Partition, None) => write!(f, "drop all that is sent to {part}"),
            (Harm::FillDisk, _) => write!(f, "fill the disk of {part}"),
        }
    }
}

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} and {}, for {:.1?}", self.faults[0], self.faults[1], self.lasts)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_gives_one_schedule_whose_first_deck_does_everything_to_every_role() {
        let deck = |seed| Vec::from_iter(rounds(seed, Duration::from_secs(45)).take(ROUNDS_A_DECK));
        for seed in 0..100 {
            assert!(deck(seed) == deck(seed) && deck(seed) != deck(seed + 1));
            let dealt: Vec<_> =
                deck(seed).iter().flat_map(|round| round.faults).map(|it| (it.part.0, it.harm)).collect();
            assert!(Role::ALL.iter().all(|&role| Harm::ALL.iter().all(|&harm| dealt.contains(&(role, harm)))));
        }
    }
}
