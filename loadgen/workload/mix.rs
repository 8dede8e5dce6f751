//! Which operations a workload is made of, and in what proportions.

use std::str::FromStr;

use clap::ValueEnum;
use fastrand::Rng;
use itertools::Itertools;

use crate::options::{Kind, Options};
use crate::tally::Operation;

const WEIGHT_MAX: u32 = 1_000_000;

/// Operations, each with the sum of its weight and all before it. There is at least one, and none has no weight.
#[derive(Clone)]
pub struct Mix(Vec<(Operation, u32)>);

impl Mix {
    fn new(weights: &[(Operation, u32)]) -> Self {
        let mut sum = 0;
        let accumulate = |&(operation, weight)| {
            sum += weight;
            (operation, sum)
        };
        Self(weights.iter().filter(|(_, weight)| *weight > 0).map(accumulate).collect())
    }

    pub fn of(options: &Options) -> Self {
        use Operation::*;
        let only = |operation| Self::new(&[(operation, 1)]);
        let read_percent = options.shape.read_percent as u32;
        match options.workload {
            Kind::Mix => options.shape.mix.clone().expect("the workload requires the option"),
            Kind::Mixed => Self::new(&[(Get, read_percent), (Put, 100 - read_percent)]),
            Kind::YcsbA => Self::new(&[(Get, 50), (Put, 50)]),
            Kind::YcsbB => Self::new(&[(Get, 95), (Put, 5)]),
            Kind::YcsbD => Self::new(&[(Get, 95), (Insert, 5)]),
            Kind::YcsbE => Self::new(&[(Scan, 95), (Insert, 5)]),
            Kind::YcsbF => Self::new(&[(Get, 50), (ReadModifyWrite, 50)]),
            Kind::Kubernetes => Self::new(&[(Cas, 600), (Get, 399), (List, 1)]),
            Kind::Get | Kind::YcsbC => only(Get),
            Kind::Put => only(Put),
            Kind::Cas => only(Cas),
            Kind::Range => only(Range),
            Kind::Add => only(Add),
            Kind::Txn => only(Txn),
            Kind::Watch => only(Event),
            Kind::Lease => only(Lease),
            Kind::LeaseKeepalive => only(LeaseKeepalive),
            Kind::LeaseExpiry => only(Expiry),
            Kind::Fill => only(Fill),
            Kind::Delete => only(Delete),
        }
    }

    #[inline]
    pub fn pick(&self, rng: &mut Rng) -> Operation {
        match self.0[..] {
            [(only, _)] => only,
            ref all => {
                let point = rng.u32(..all[all.len() - 1].1);
                all[all.iter().filter(|(_, sum)| *sum <= point).count()].0
            }
        }
    }

    pub fn operations(&self) -> impl Iterator<Item = Operation> {
        self.0.iter().map(|&(operation, _)| operation)
    }

    pub fn has_any(&self, operations: &[Operation]) -> bool {
        self.operations().any(|operation| operations.contains(&operation))
    }

    pub fn is_plain(&self) -> bool {
        self.operations().all(|operation| matches!(operation, Operation::Get | Operation::Put))
    }

    pub fn needs_keys(&self) -> bool {
        use Operation::*;
        self.has_any(&[Get, Delete, Cas, ReadModifyWrite, Range, Scan, List])
    }

    pub fn grows_the_store(&self) -> bool {
        use Operation::*;
        self.operations().any(|operation| !matches!(operation, Get | Delete | Range | Scan | List))
    }
}

impl FromStr for Mix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mixable = || Operation::value_variants().iter().copied().filter(|operation| operation.can_be_mixed());
        let part = |part: &str| {
            let (name, weight) = part.split_once('=').ok_or("expected parts such as get=80,put=20")?;
            let operation = mixable().find(|operation| operation.to_string() == name);
            let operation = operation.ok_or_else(|| format!("the operations are {}", mixable().join(", ")))?;
            let weight = weight.parse().ok().filter(|weight| (1..=WEIGHT_MAX).contains(weight));
            Ok((operation, weight.ok_or_else(|| format!("a weight is a whole number from 1 to {WEIGHT_MAX}"))?))
        };
        let weights = text.split(',').map(part).collect::<Result<Vec<_>, String>>()?;
        match weights.iter().map(|&(operation, _)| operation).duplicates().next() {
            Some(operation) => Err(format!("{operation} is named twice")),
            None => Ok(Self::new(&weights)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operations_are_picked_in_proportion_to_their_weight() {
        let (mix, mut rng) = ("get=6,add=1,scan=3".parse::<Mix>().unwrap(), Rng::with_seed(1));
        let picks = (0..100_000).map(|_| mix.pick(&mut rng)).counts_by(|operation| operation.to_string());
        assert_eq!(["get", "add", "scan"].map(|name| (picks[name] + 500) / 1000), [60, 10, 30]);
    }

    #[test]
    fn a_bad_mix_is_refused() {
        for text in ["", "get", "get=0", "get=1.5", "get=1,get=2", "fill=1", "got=1", "get=4294967295"] {
            assert!(text.parse::<Mix>().is_err(), "{text}");
        }
    }
}
