//! The flags that time certificate jobs.

use std::time::Duration;

#[derive(Clone, Copy, clap::Args)]
#[command(next_help_heading = "Certificate jobs")]
#[group(id = "jobs")]
pub(crate) struct Settings {
    /// How long a server's certificate from the service CA lasts; it is renewed after two thirds of that
    #[arg(long, env = "LIMEN_SERVICE_TTL", default_value = "30d", value_name = "DURATION")]
    #[arg(value_parser = between("1s", "365d"))]
    pub(super) service_ttl: Duration,
    /// The wait before a job's second attempt; each later wait is twice as long
    #[arg(long, env = "LIMEN_JOB_RETRY", default_value = "30s", value_name = "DURATION")]
    #[arg(value_parser = between("1ms", "1h"))]
    pub(super) job_retry: Duration,
    /// How long a worker may be silent in an attempt before that has failed
    #[arg(long, env = "LIMEN_JOB_TIMEOUT", default_value = "10m", value_name = "DURATION")]
    #[arg(value_parser = between("1s", "1h"))]
    pub(super) job_timeout: Duration,
}

fn between(least: &'static str, most: &'static str) -> impl Fn(&str) -> Result<Duration, String> + Clone {
    move |text| {
        let parse = |text| humantime::parse_duration(text).map_err(|error| error.to_string());
        let duration = parse(text)?;
        let fits = (parse(least)?..=parse(most)?).contains(&duration);
        if fits { Ok(duration) } else { Err(format!("it must be from {least} to {most}")) }
    }
}
