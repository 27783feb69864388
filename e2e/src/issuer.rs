//! An issuer of workloads' JWTs on loopback: discovery, a key set, and the token service of a GitHub Actions job.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::{KeyPair, KeySize, PublicKeyComponents};
use aws_lc_rs::signature::{KeyPair as _, RSA_PKCS1_SHA256};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Issuer {
    pub url: String,
    state: Arc<Mutex<State>>,
}

struct State {
    key: KeyPair,
    key_id: u32,
    is_down: bool,
    fetches: usize,
    /// The claims of each job, by the secret with which it asks.
    jobs: Vec<(String, Value)>,
}

impl Issuer {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let key = KeyPair::generate(KeySize::Rsa2048).unwrap();
        let state = Arc::new(Mutex::new(State { key, key_id: 1, is_down: false, fetches: 0, jobs: Vec::new() }));
        let this = Self { url: format!("http://{}", listener.local_addr().unwrap()), state };
        let server = this.clone();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| server.serve(&stream)));
        this
    }

    /// A good token for five minutes, with `claims` added or replaced. A null removes one.
    pub fn token(&self, audience: &str, claims: &Value) -> String {
        let now = Timestamp::now().as_second();
        let mut all = json!({
            "iss": self.url, "aud": audience, "sub": "job", "nbf": now, "exp": now + 300, "jti": fastrand::u64(..).to_string(),
        });
        all.as_object_mut().unwrap().extend(claims.as_object().unwrap().clone());
        all.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        let state = self.state();
        let header = json!({ "alg": "RS256", "typ": "JWT", "kid": state.key_id.to_string() });
        let signed = [header, all].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let mut signature = vec![0; state.key.public_modulus_len()];
        state.key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), signed.as_bytes(), &mut signature).unwrap();
        format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
    }

    /// `token` with another header, which its signature no longer fits.
    pub fn with_header(token: &str, header: &Value) -> String {
        format!("{}.{}", URL_SAFE_NO_PAD.encode(header.to_string()), token.split_once('.').unwrap().1)
    }

    /// The variables with which a GitHub Actions job that has `claims` asks for its tokens.
    pub fn job(&self, claims: &Value) -> [(&'static str, String); 2] {
        let secret = format!("job-secret-{}", fastrand::u64(..));
        self.state().jobs.push((secret.clone(), claims.clone()));
        [
            ("ACTIONS_ID_TOKEN_REQUEST_URL", format!("{}/token?api-version=2.0", self.url)),
            ("ACTIONS_ID_TOKEN_REQUEST_TOKEN", secret),
        ]
    }

    pub fn jwks(&self) -> String {
        let state = self.state();
        let PublicKeyComponents::<Vec<u8>> { n, e } = state.key.public_key().into();
        let [n, e] = [n, e].map(|number| URL_SAFE_NO_PAD.encode(number));
        json!({ "keys": [{ "kty": "RSA", "use": "sig", "kid": state.key_id.to_string(), "n": n, "e": e }] }).to_string()
    }

    /// Replaces its key.
    pub fn rotate(&self) {
        let mut state = self.state();
        (state.key, state.key_id) = (KeyPair::generate(KeySize::Rsa2048).unwrap(), state.key_id + 1);
    }

    pub fn set_down(&self, is_down: bool) {
        self.state().is_down = is_down;
    }

    /// How often its key set was fetched.
    pub fn fetches(&self) -> usize {
        self.state().fetches
    }

    fn serve(&self, mut stream: &TcpStream) {
        let lines = BufReader::new(stream).lines().map_while(Result::ok);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let (status, body) = self.answer(&head).map_or((503, String::new()), |body| (200, body));
        let _ =
            write!(stream, "HTTP/1.1 {status} \r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    }

    fn answer(&self, head: &[String]) -> Option<String> {
        match head.first()?.split(' ').nth(1).filter(|_| !self.state().is_down)? {
            "/.well-known/openid-configuration" => {
                Some(json!({ "issuer": self.url, "jwks_uri": format!("{}/keys", self.url) }).to_string())
            }
            "/keys" => {
                self.state().fetches += 1;
                Some(self.jwks())
            }
            target => {
                let audience = target.strip_prefix("/token?api-version=2.0&audience=")?;
                let secret = head.iter().find_map(|line| line.strip_prefix("authorization: Bearer "))?;
                let (_, claims) = self.state().jobs.iter().find(|(known, _)| known == secret)?.clone();
                Some(json!({ "value": self.token(audience, &claims) }).to_string())
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}
