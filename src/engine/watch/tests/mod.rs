mod against_model;
mod costs;
mod stories;
