//! Finding a point that satisfies some formulas: narrow what is forced, then split on what is not.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;

use fixedbitset::FixedBitSet;

use super::Unproved;
use super::formula::{Formula, Node, Var};

const MILLION: usize = 1_000_000;
/// Reading this much of a set takes about as long as visiting one part of a formula.
const BITS_A_STEP: usize = 4096;

/// Counts steps and not time, so that a policy compiles on every machine or on none.
pub(super) struct Budget {
    millions: usize,
    spent: Cell<usize>,
}

impl Budget {
    pub(super) fn millions(millions: usize) -> Self {
        Self { millions, spent: Cell::new(0) }
    }

    pub(super) fn spend(&self, steps: usize) -> Result<(), Unproved> {
        self.spent.set(self.spent.get().saturating_add(steps));
        if self.spent.get() > self.millions * MILLION { Err(Unproved::Steps(self.millions)) } else { Ok(()) }
    }

    pub(super) fn spent(&self) -> usize {
        self.spent.get()
    }
}

/// The values that each variable may still take. One that is left out may take any.
#[derive(Clone, Default)]
pub(super) struct Region(BTreeMap<Var, Rc<FixedBitSet>>);

/// What becomes of a point that satisfies every formula so far.
pub(super) enum Verdict<T> {
    Found(T),
    /// It is no answer, and nor is any other point of which this is false.
    Needs(Formula),
}

/// A region, and the formulas that it has yet to settle.
#[derive(Clone, Default)]
struct Branch {
    region: Region,
    goals: Vec<Formula>,
    /// How many of the search's lessons it has taken on.
    learned: usize,
}

/// Finds a point that satisfies all of `given`, one of `options` and the judge.
pub(super) fn find<T>(
    given: &[Formula],
    options: &[Formula],
    budget: &Budget,
    judge: impl Fn(&Region) -> Result<Verdict<T>, Unproved>,
) -> Result<Option<(Region, T)>, Unproved> {
    let mut start = Branch { goals: given.to_vec(), ..Branch::default() };
    if !start.settle(budget)? {
        return Ok(None);
    }
    for option in options {
        if start.region.truth(option, budget)? == Some(false) {
            continue;
        }
        let (mut pending, mut lessons) = (vec![start.fork(budget)?], vec![option.clone()]);
        while let Some(mut branch) = pending.pop() {
            branch.goals.extend_from_slice(&lessons[branch.learned..]);
            branch.learned = lessons.len();
            if !branch.settle(budget)? {
                continue;
            }
            // The newest goal is the likeliest to be what makes the rest impossible.
            if let Some(goal) = branch.goals.last() {
                let guess = branch.region.guess(goal, budget)?;
                let mut otherwise = branch.fork(budget)?;
                otherwise.goals.push(!guess.clone());
                branch.goals.push(guess);
                pending.push(otherwise);
            } else {
                match judge(&branch.region)? {
                    Verdict::Found(answer) => return Ok(Some((branch.region, answer))),
                    Verdict::Needs(lesson) => lessons.push(lesson),
                }
            }
            pending.push(branch);
        }
    }
    Ok(None)
}

impl Branch {
    fn fork(&self, budget: &Budget) -> Result<Self, Unproved> {
        budget.spend(self.region.0.len() + self.goals.len())?;
        Ok(self.clone())
    }

    /// Narrows the region until every goal that is left offers a choice. `false` if some goal cannot be met.
    fn settle(&mut self, budget: &Budget) -> Result<bool, Unproved> {
        loop {
            let (mut pending, mut narrowed) = (std::mem::take(&mut self.goals), false);
            while let Some(goal) = pending.pop() {
                budget.spend(1)?;
                let parts = match &*goal.node {
                    Node::All(parts) if goal.negated => parts,
                    Node::All(parts) => {
                        pending.extend_from_slice(parts);
                        continue;
                    }
                    Node::Among(var, values) => {
                        match self.region.truth(&goal, budget)? {
                            Some(false) => return Ok(false),
                            Some(true) => continue,
                            None => self.region.narrow(*var, values, goal.negated),
                        }
                        narrowed = true;
                        continue;
                    }
                };
                match self.region.undecided(parts, budget)? {
                    Parts::SomeFalse => {}
                    Parts::AllTrue => return Ok(false),
                    Parts::Open { first, alone: true } => pending.push(!first.clone()),
                    Parts::Open { .. } => self.goals.push(goal.clone()),
                }
            }
            self.goals.reverse();
            if !narrowed {
                return Ok(true);
            }
        }
    }
}

/// How the parts of a conjunction stand.
enum Parts<'f> {
    SomeFalse,
    AllTrue,
    Open { first: &'f Formula, alone: bool },
}

impl Region {
    /// The variable's value at the region's plainest point.
    pub(super) fn value(&self, var: Var) -> usize {
        self.0.get(&var).and_then(|values| values.minimum()).unwrap_or(0)
    }

    /// The variables that are not 0 there.
    pub(super) fn raised(&self) -> impl Iterator<Item = Var> {
        self.0.iter().filter(|(_, values)| !values.contains(0)).map(|(var, _)| *var)
    }

    fn narrow(&mut self, var: Var, values: &FixedBitSet, negated: bool) {
        let mut left = values.clone();
        if negated {
            left.toggle_range(..);
        }
        if let Some(before) = self.0.get(&var) {
            left.intersect_with(before);
        }
        self.0.insert(var, Rc::new(left));
    }

    /// `None` unless the formula is plainly the same all over the region.
    fn truth(&self, formula: &Formula, budget: &Budget) -> Result<Option<bool>, Unproved> {
        budget.spend(1)?;
        let truth = match &*formula.node {
            Node::Among(var, values) => {
                budget.spend(values.len() / BITS_A_STEP)?;
                match self.0.get(var) {
                    Some(left) if left.is_disjoint(values) => Some(false),
                    Some(left) if left.is_subset(values) => Some(true),
                    _ => None,
                }
            }
            Node::All(parts) => match self.undecided(parts, budget)? {
                Parts::SomeFalse => Some(false),
                Parts::AllTrue => Some(true),
                Parts::Open { .. } => None,
            },
        };
        Ok(truth.map(|truth| truth != formula.negated))
    }

    fn undecided<'f>(&self, parts: &'f [Formula], budget: &Budget) -> Result<Parts<'f>, Unproved> {
        let mut so_far = Parts::AllTrue;
        for part in parts {
            so_far = match (self.truth(part, budget)?, so_far) {
                (Some(false), _) => return Ok(Parts::SomeFalse),
                (Some(true), same) => same,
                (None, Parts::Open { first, .. }) => Parts::Open { first, alone: false },
                (None, _) => Parts::Open { first: part, alone: true },
            };
        }
        Ok(so_far)
    }

    /// A statement about one variable that splits the region, and brings an undecided goal nearer to true.
    fn guess(&self, goal: &Formula, budget: &Budget) -> Result<Formula, Unproved> {
        if let Node::All(parts) = &*goal.node
            && let Parts::Open { first, .. } = self.undecided(parts, budget)?
        {
            return self.guess(&if goal.negated { !first.clone() } else { first.clone() }, budget);
        }
        Ok(goal.clone())
    }
}
