mod against_model;
mod stories;
