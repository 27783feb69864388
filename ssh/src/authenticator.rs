//! The server's side of authentication. The only way in is an OpenSSH user certificate and proof of its key.

use ssh_key::{Certificate, certificate::CertType, public::KeyData};

use crate::{
    Error, Transport, Untrusted,
    error::printable,
    signature::verifies,
    trust::check_certificate,
    wire::{
        Reader, SERVICE_ACCEPT, SERVICE_REQUEST, USERAUTH_BANNER, USERAUTH_FAILURE, USERAUTH_PK_OK, USERAUTH_REQUEST,
        USERAUTH_SUCCESS, Writer,
    },
};

/// Every message counts. There is room for a client that first offers each key in a well-filled agent.
const MAX_ATTEMPTS: u32 = 32;

pub struct Authenticator {
    authorities: Vec<KeyData>,
    attempts: u32,
    in_service: bool,
    refusal: Option<Untrusted>,
}

/// A client that holds the key of a valid user certificate from a pinned authority. Whether the certificate's
/// principals allow the login is for the caller to say. The client waits until it is accepted or disconnected.
#[derive(Debug)]
pub struct Login {
    name: String,
    certificate: Certificate,
}

impl Authenticator {
    pub fn new(authorities: Vec<KeyData>) -> Self {
        Self { authorities, attempts: 0, in_service: false, refusal: None }
    }

    /// Answers one message from `transport`. `now` is in seconds since the Unix epoch.
    pub fn handle(&mut self, transport: &mut Transport, message: &[u8], now: u64) -> Result<Option<Login>, Error> {
        if self.attempts == MAX_ATTEMPTS {
            return Err(Error::TooManyAttempts(MAX_ATTEMPTS));
        }
        self.attempts += 1;
        let mut fields = Reader::new(message);
        match fields.byte()? {
            SERVICE_REQUEST => {
                expect_service(&mut fields, "ssh-userauth")?;
                self.in_service = true;
                transport.send(&Writer::message(SERVICE_ACCEPT).string("ssh-userauth"))?;
                Ok(None)
            }
            USERAUTH_REQUEST if self.in_service => self.attempt(transport, message, fields, now),
            number => Err(Error::Unexpected(number)),
        }
    }

    /// What was wrong with the last certificate that was turned down.
    pub fn refusal(&self) -> Option<&Untrusted> {
        self.refusal.as_ref()
    }

    fn attempt(
        &mut self,
        transport: &mut Transport,
        message: &[u8],
        mut fields: Reader,
        now: u64,
    ) -> Result<Option<Login>, Error> {
        let name = str::from_utf8(fields.string()?).map_err(|_| Error::Malformed)?;
        expect_service(&mut fields, "ssh-connection")?;
        if fields.string()? != b"publickey" {
            return fail(transport);
        }
        let (is_signed, algorithm, blob) = (fields.bool()?, fields.string()?, fields.string()?);
        let Ok(certificate) = Certificate::from_bytes(blob) else { return fail(transport) };
        if let Err(refusal) = check_certificate(&certificate, CertType::User, &self.authorities, now) {
            // A failure has no room for a reason, and clients print banners.
            transport.send(&Writer::message(USERAUTH_BANNER).string(format!("limen: {refusal}\r\n")).string(""))?;
            self.refusal = Some(refusal);
            return fail(transport);
        }
        // Anyone can offer a certificate. Only a signature over this connection's id proves whose it is.
        if !is_signed {
            transport.send(&Writer::message(USERAUTH_PK_OK).string(algorithm).string(blob))?;
            return Ok(None);
        }
        let session_id = transport.session_id().ok_or(Error::Unexpected(USERAUTH_REQUEST))?;
        let signed = Writer::default().string(session_id).raw(&message[..message.len() - fields.rest().len()]);
        let signature = fields.string()?;
        fields.finish()?;
        if !verifies(certificate.public_key(), algorithm, &signed, signature) {
            return fail(transport);
        }
        Ok(Some(Login { name: name.to_owned(), certificate }))
    }
}

impl Login {
    /// The account that the client asks for.
    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn certificate(&self) -> &Certificate {
        &self.certificate
    }

    pub fn accept(self, transport: &mut Transport) -> Result<(), Error> {
        transport.send(&[USERAUTH_SUCCESS])
    }
}

fn expect_service(fields: &mut Reader, expected: &str) -> Result<(), Error> {
    let service = fields.string()?;
    if service == expected.as_bytes() { Ok(()) } else { Err(Error::Service(printable(service))) }
}

fn fail(transport: &mut Transport) -> Result<Option<Login>, Error> {
    transport.send(&Writer::message(USERAUTH_FAILURE).string("publickey").bool(false))?;
    Ok(None)
}
