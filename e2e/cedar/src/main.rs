//! Reads policies, entities and requests as JSON, and prints Cedar's answer to each request and the time it took.

use std::error::Error;
use std::io;
use std::time::Instant;

use cedar_policy::{Authorizer, Context, Decision, Entities, EntityUid, PolicySet, Request};
use serde_json::{Value, json};

fn main() -> Result<(), Box<dyn Error>> {
    let mut input: Value = serde_json::from_reader(io::stdin().lock())?;
    let policies: PolicySet = input["policies"].as_str().ok_or("no policies")?.parse()?;
    let entities = Entities::from_json_value(input["entities"].take(), None)?;
    let authorizer = Authorizer::new();

    let (mut allowed, mut seconds) = (Vec::new(), Vec::new());
    for request in input["requests"].as_array().ok_or("no requests")? {
        let [principal, action, resource] =
            ["principal", "action", "resource"].map(|part| EntityUid::from_json(request[part].clone()));
        let context = Context::from_json_value(request["context"].clone(), None)?;
        let request = Request::new(principal?, action?, resource?, context, None)?;

        let started = Instant::now();
        let response = authorizer.is_authorized(&request, &policies, &entities);
        seconds.push(started.elapsed().as_secs_f64());

        // Cedar skips a policy that fails, which would hide a mistake in the translation.
        if let Some(error) = response.diagnostics().errors().next() {
            return Err(error.to_string().into());
        }
        allowed.push(response.decision() == Decision::Allow);
    }
    let version = cedar_policy::get_sdk_version().to_string();
    println!("{}", json!({ "version": version, "allowed": allowed, "seconds": seconds }));
    Ok(())
}
