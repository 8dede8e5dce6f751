//! The options that say which cluster a command talks to, and as whom.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;

use crate::api::Secret;
use crate::client::{Client, Config, Credentials, Endpoint};
use crate::runtime::client_tls_config;

// The load generator takes these too. A doc comment here would become the programs' description.
#[derive(Args, Clone)]
#[command(next_help_heading = "Connection options")]
pub struct AccessOptions {
    /// Members of the cluster, separated by commas
    #[arg(long, global = true, env = "ETCDCTL_ENDPOINTS", value_name = "HOST:PORT", value_delimiter = ',')]
    #[arg(default_value = "127.0.0.1:2379")]
    pub endpoints: Vec<String>,
    /// Log in as this user; the password is asked for if it is not given
    #[arg(long, global = true, env = "ETCDCTL_USER", hide_env_values = true, value_name = "NAME[:PASSWORD]")]
    pub user: Option<String>,
    /// The user's password; with it, the name may hold a colon
    #[arg(long, global = true, env = "ETCDCTL_PASSWORD", hide_env_values = true)]
    pub password: Option<String>,
    /// Use TLS, and trust the authorities in this PEM file
    #[arg(long, global = true, env = "ETCDCTL_CACERT", value_name = "FILE")]
    cacert: Option<PathBuf>,
    /// Present this certificate
    #[arg(long, global = true, env = "ETCDCTL_CERT", value_name = "FILE")]
    cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(id = "cert_key", long = "key", global = true, env = "ETCDCTL_KEY", value_name = "FILE")]
    key: Option<PathBuf>,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Connection options")]
pub struct ConnectionOptions {
    #[command(flatten)]
    pub access: AccessOptions,
    /// Send reads and watches to the followers among the endpoints
    #[arg(long, global = true)]
    read_from_followers: bool,
    /// How long a request may take, with its connecting and its retries
    #[arg(long, global = true, env = "ETCDCTL_COMMAND_TIMEOUT", value_name = "DURATION", default_value = "5s")]
    #[arg(value_parser = humantime::parse_duration)]
    pub command_timeout: Duration,
    /// More time, on top of the command timeout
    #[arg(long, global = true, env = "ETCDCTL_DIAL_TIMEOUT", value_name = "DURATION")]
    #[arg(value_parser = humantime::parse_duration)]
    dial_timeout: Option<Duration>,
}

impl AccessOptions {
    /// Reads the certificates, and asks for the password if it must. Call it once.
    pub fn config(&self) -> anyhow::Result<Config> {
        let mut config = Config::new(&self.endpoints)?;
        ensure!(self.cert.is_some() == self.key.is_some(), "--cert and --key go together");
        let identity = self.cert.as_deref().zip(self.key.as_deref());
        config.tls = self.cacert.as_deref().map(|ca| client_tls_config(ca, identity)).transpose()?;
        let wants_tls = identity.is_some() || config.endpoints.iter().any(|endpoint| endpoint.requires_tls);
        ensure!(config.tls.is_some() || !wants_tls, "TLS needs --cacert, to check the server's certificate");
        ensure!(self.user.is_some() || self.password.is_none(), "--password needs --user");
        config.credentials = self.user.as_deref().map(|user| self.credentials(user)).transpose()?;
        Ok(config)
    }

    fn credentials(&self, user: &str) -> anyhow::Result<Credentials> {
        let (user, password) = match (&self.password, user.split_once(':')) {
            (Some(password), _) => (user, password.clone()),
            (None, Some((user, password))) => (user, password.into()),
            (None, None) => (user, ask_password("Password: ")?),
        };
        Ok(Credentials { user: user.into(), password: Secret(password) })
    }
}

impl ConnectionOptions {
    /// As [`AccessOptions::config`], with the timeouts.
    pub fn config(&self) -> anyhow::Result<Config> {
        let mut config = self.access.config()?;
        config.timeout = self.command_timeout.saturating_add(self.dial_timeout.unwrap_or_default());
        config.read_from_followers = self.read_from_followers;
        Ok(config)
    }

    pub fn connect(&self) -> anyhow::Result<Client> {
        Ok(Client::blocking(self.config()?)?)
    }
}

/// A client that talks to this endpoint and no other.
pub fn connect_to(endpoint: &Endpoint, config: &Config) -> anyhow::Result<Client> {
    let mut config = config.clone();
    (config.endpoints, config.follow_primary) = (vec![endpoint.clone()], false);
    Ok(Client::blocking(config)?)
}

pub(super) fn ask_password(prompt: &str) -> anyhow::Result<String> {
    rpassword::prompt_password(prompt).context("cannot ask for the password on a terminal")
}
