use limen_ssh::{
    Authenticator, Credential, Error, HostTrust, Login, Transport, Untrusted, is_logged_in, log_in, wire::*,
};
use ssh_key::{Certificate, HashAlg, certificate::CertType};

use crate::fixtures::*;

struct Attempt {
    client: Transport,
    server: Transport,
    authenticator: Authenticator,
}

impl Attempt {
    fn new() -> Self {
        let (mut server, mut authenticator) = (server(), Authenticator::new(vec![public(AUTHORITY)]));
        let (client, request) = connect(&mut server, &trust());
        authenticator.handle(&mut server, &request, NOW).unwrap();
        Self { client, server, authenticator }
    }

    fn request(&mut self, certificate: &Certificate) -> Vec<u8> {
        let host = trust().check(self.client.host_key().unwrap(), NOW).unwrap();
        log_in(&mut self.client, &host, "deploy", &Credential::new(&key(USER), certificate).unwrap()).unwrap();
        deliver(&mut self.client, &mut self.server).unwrap().remove(0)
    }

    fn handle(&mut self, message: &[u8], now: u64) -> Result<Option<Login>, Error> {
        self.authenticator.handle(&mut self.server, message, now)
    }

    fn answer(&mut self) -> Vec<u8> {
        deliver(&mut self.server, &mut self.client).unwrap().pop().unwrap()
    }
}

fn alice() -> Certificate {
    certify(public(USER), CertType::User, "alice")
}

fn refusal(certificate: &Certificate, now: u64) -> Untrusted {
    let mut attempt = Attempt::new();
    let request = attempt.request(certificate);
    assert!(attempt.handle(&request, now).unwrap().is_none());
    assert_eq!(is_logged_in(&attempt.answer()), Err(Error::LoginRefused));
    attempt.authenticator.refusal().unwrap().clone()
}

#[test]
fn a_certificate_logs_in_with_a_clock_a_minute_behind() {
    let mut attempt = Attempt::new();
    let request = attempt.request(&alice());
    let login = attempt.handle(&request, NOW - 60).unwrap().unwrap();
    assert_eq!((login.name(), login.certificate()), ("deploy", &alice()));
    assert_eq!(is_logged_in(&attempt.answer()), Ok(false));
    login.accept(&mut attempt.server).unwrap();
    assert_eq!(is_logged_in(&attempt.answer()), Ok(true));
}

#[test]
fn another_authority_is_refused() {
    let certificate = draft(public(USER), CertType::User, "alice").sign(&key(STRANGER)).unwrap();
    assert_eq!(refusal(&certificate, NOW), Untrusted::UnknownAuthority(public(STRANGER).fingerprint(HashAlg::Sha256)));
}

#[test]
fn an_edited_certificate_is_refused() {
    let mut bytes = alice().to_bytes().unwrap();
    let name = bytes.windows(5).position(|window| window == b"alice").unwrap();
    bytes[name..name + 5].copy_from_slice(b"admin");
    assert_eq!(refusal(&Certificate::from_bytes(&bytes).unwrap(), NOW), Untrusted::Signature);
}

#[test]
fn a_host_certificate_is_no_users() {
    assert_eq!(refusal(&certify(public(USER), CertType::Host, "alice"), NOW), Untrusted::Purpose);
}

#[test]
fn a_restriction_we_cannot_enforce_is_refused() {
    let mut draft = draft(public(USER), CertType::User, "alice");
    draft.critical_option("force-command", "true").unwrap();
    assert_eq!(refusal(&draft.sign(&key(AUTHORITY)).unwrap(), NOW), Untrusted::CriticalOption("force-command".into()));
}

#[test]
fn a_certificate_out_of_its_time_is_refused() {
    assert_eq!(refusal(&alice(), NOW - 61), Untrusted::Early(61));
    assert_eq!(refusal(&alice(), alice().valid_before() + 60), Untrusted::Expired(60));
}

#[test]
fn offering_a_certificate_is_not_proving_it() {
    let mut attempt = Attempt::new();
    let offer = Writer::message(USERAUTH_REQUEST).string("deploy").string("ssh-connection").string("publickey");
    let offer = offer.bool(false).string("ssh-ed25519-cert-v01@openssh.com").string(alice().to_bytes().unwrap());
    assert!(attempt.handle(&offer, NOW).unwrap().is_none());
    assert_eq!(attempt.answer()[0], USERAUTH_PK_OK);
    assert_eq!(attempt.handle(&[CHANNEL_OPEN], NOW).unwrap_err(), Error::Unexpected(CHANNEL_OPEN));
}

#[test]
fn a_proof_from_another_connection_is_refused_and_attempts_run_out() {
    let (stolen, mut attempt) = (Attempt::new().request(&alice()), Attempt::new());
    for _ in 1..32 {
        assert!(attempt.handle(&stolen, NOW).unwrap().is_none());
        assert_eq!(attempt.answer()[0], USERAUTH_FAILURE);
    }
    assert_eq!(attempt.handle(&stolen, NOW).unwrap_err(), Error::TooManyAttempts(32));
}

#[test]
fn a_credential_needs_the_certificates_own_key() {
    assert_eq!(Credential::new(&key(STRANGER), &alice()).err(), Some(Error::Credential));
}

fn check_host(purpose: CertType, principal: &str, asked: &HostTrust, checked: &HostTrust) -> Result<(), Untrusted> {
    let (client, _) = connect(&mut server_with(&certify(public(HOST), purpose, principal)), asked);
    checked.check(client.host_key().unwrap(), NOW).map(drop)
}

#[test]
fn a_host_certificate_must_name_the_host() {
    let check = |principal| check_host(CertType::Host, principal, &trust(), &trust());
    assert_eq!((check("DB.example.com"), check("*.example.com")), (Ok(()), Ok(())));
    for other in ["web.example.com", "*b.example.com", "example.com", "*"] {
        assert_eq!(check(other), Err(Untrusted::Name("db.example.com".into())));
    }
}

#[test]
fn a_users_certificate_is_no_hosts() {
    assert_eq!(check_host(CertType::User, "db.example.com", &trust(), &trust()), Err(Untrusted::Purpose));
}

#[test]
fn a_plain_host_key_must_be_pinned() {
    let check = |checked| check_host(CertType::Host, "db.example.com", &HostTrust::Keys(vec![]), &checked);
    let fingerprint = public(HOST).fingerprint(HashAlg::Sha256);
    assert_eq!(check(HostTrust::Keys(vec![public(STRANGER), public(HOST)])), Ok(()));
    assert_eq!(check(HostTrust::Keys(vec![public(STRANGER)])), Err(Untrusted::UnknownKey(fingerprint)));
    assert_eq!(check(HostTrust::Keys(vec![])), Err(Untrusted::UnknownKey(fingerprint)));
    assert_eq!(check(trust()), Err(Untrusted::NoCertificate(fingerprint)));
}
