//! What only tests need: the simulator, the model that it checks against, and makers of inputs.

#[cfg(any(test, fuzzing))]
pub mod arbitrary;
#[cfg(feature = "engine")]
pub mod counts;
#[cfg(all(feature = "engine", any(test, fuzzing)))]
pub mod fixture;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
#[cfg(feature = "engine")]
pub mod model;
#[cfg(feature = "engine")]
pub mod sim;
#[cfg(all(feature = "engine", any(test, fuzzing)))]
pub mod storage_harness;
