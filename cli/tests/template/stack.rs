//! A real cluster behind the code host's repository, set up for CI as the template's README says.

use std::path::Path;

use limen_e2e::{Issuer, Process, Signal, eventually, free_port, program};
use limen_identity::{Fingerprint, pem_certificates};

use crate::LIMEN;
use crate::forge::Forge;

pub(crate) struct Stack {
    process: Process,
    /// Stands in for the code host's issuer.
    pub(crate) issuer: Issuer,
    pub(crate) proxy: String,
    pub(crate) ca_pin: String,
    /// CI's signing key, as a web form leaves it.
    pub(crate) key: String,
}

impl Stack {
    /// Replaces the forge's repository with the development stack's, which comes from the same template.
    pub(crate) fn start(forge: &Forge, grants: &str) -> Self {
        let (home, issuer, port) = (&forge.home, Issuer::start(), free_port());
        let mut dev = program(Path::new(LIMEN));
        dev.args(["dev", "--port", &port.to_string(), "--dir"]).arg(home.path("stack"));
        let mut process = Process::start(&mut dev, &home.path("stack.log"));
        eventually("the stack", || {
            assert!(process.is_running());
            home.path("stack/env").exists().then_some(())
        });

        home.ok("rm -rf acme fork && git clone -q stack/policy acme");
        let mut grants = home.read(&format!("acme/ci/{grants}"));
        for (blanks, value) in [
            (["OWNER/REPO", "GROUP/PROJECT"], "acme/access"),
            (["REPOSITORY-ID", "PROJECT-ID"], "5"),
            (["https://token.actions.githubusercontent.com", "https://gitlab.com"], &issuer.url),
        ] {
            grants = blanks.iter().fold(grants, |grants, blank| grants.replace(blank, value));
        }
        home.write("acme/policy/ci.toml", &grants);
        let bots = r#"except = ["group:admins", "bot:ci-deployer", "bot:ci-planner"]"#;
        let guardrails = home.read("acme/policy/guardrails.toml").replace(r#"except = ["group:admins"]"#, bots);
        home.write("acme/policy/guardrails.toml", &guardrails);
        home.ok(r#"echo "ci = '$(cut -d' ' -f1,2 ci.pub)'" >>acme/limen.toml"#);
        home.ok(". stack/env && cd acme && git add -A && git commit -qm CI && limen apply --yes --wait");
        home.ok("git clone -q acme fork");

        let ca_pin = Fingerprint::of(&pem_certificates(&home.read("stack/internal-ca.pem")).unwrap()[0]).to_string();
        let key = home.read("ci").trim().replace('\n', "\r\n");
        Self { process, issuer, proxy: format!("localhost:{port}"), ca_pin, key }
    }

    /// The bots that have logged in, one a line.
    pub(crate) fn logins(&self, forge: &Forge) -> String {
        forge.home.ok(". stack/env && limen admin audit --type user.login | jq -r 'select(.token_type).user'")
    }

    /// Why the last login was refused.
    pub(crate) fn refusal(&self, forge: &Forge) -> String {
        forge.home.ok(". stack/env && limen admin audit --type login.refused | jq -rs 'last.reason'")
    }
}

impl Drop for Stack {
    fn drop(&mut self) {
        self.process.stop(Signal::TERM);
    }
}
