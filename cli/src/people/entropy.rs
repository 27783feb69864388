//! TLS for the ProxyCommand that draws its randomness straight from the kernel.
//!
//! aws-lc gathers CPU jitter for 60 ms before its first random byte, and every `ssh` would wait for that. A variable turns
//! it off at build time, but `cargo install --git` reads none of this repository's settings. So the three things that
//! would ask aws-lc for randomness are done here: nonces, the key share and the signature.

use std::sync::Arc;

use aws_lc_rs::agreement::{self, PrivateKey, UnparsedPublicKey, X25519};
use limen_identity::tls;
use ml_kem::{Decapsulate, DecapsulationKey, KeyExport, MlKem768};
use p256::ecdsa::signature::Signer as _;
use p256::ecdsa::{self, DerSignature};
use p256::pkcs8::DecodePrivateKey;
use rustls::crypto::{
    ActiveKeyExchange, CryptoProvider, GetRandomFailed, KeyProvider, SecureRandom, SharedSecret, SupportedKxGroup,
};
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::{Signer, SigningKey};
use rustls::{Error, NamedGroup, PeerMisbehaved, SignatureAlgorithm, SignatureScheme};
use zeroize::Zeroizing;

const SCHEME: SignatureScheme = SignatureScheme::ECDSA_NISTP256_SHA256;

pub(super) fn provider() -> Arc<CryptoProvider> {
    let usual = CryptoProvider::clone(&tls::provider());
    Arc::new(CryptoProvider { secure_random: &Kernel, kx_groups: vec![&Kernel], key_provider: &Kernel, ..usual })
}

#[derive(Debug)]
struct Kernel;

/// A client's half of X25519MLKEM768. In the shares and in the secret alike, ML-KEM's part comes first.
struct Share {
    lattice: DecapsulationKey<MlKem768>,
    curve: PrivateKey,
    public: Vec<u8>,
}

/// Its signatures need no randomness (RFC 6979).
#[derive(Clone, Debug)]
struct Key(ecdsa::SigningKey);

impl SecureRandom for Kernel {
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        getrandom::fill(bytes).or(Err(GetRandomFailed))
    }
}

impl SupportedKxGroup for Kernel {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let (mut seed, mut scalar) = (Zeroizing::new([0; 64]), Zeroizing::new([0; 32]));
        self.fill(&mut *seed)?;
        self.fill(&mut *scalar)?;
        let lattice = DecapsulationKey::<MlKem768>::from_seed((*seed).into());
        let curve = PrivateKey::from_private_key(&X25519, &*scalar).map_err(failed)?;
        let point = curve.compute_public_key().map_err(failed)?;
        let public = [&lattice.encapsulation_key().to_bytes()[..], point.as_ref()].concat();
        Ok(Box::new(Share { lattice, curve, public }))
    }

    fn name(&self) -> NamedGroup {
        NamedGroup::X25519MLKEM768
    }
}

impl ActiveKeyExchange for Share {
    fn complete(self: Box<Self>, theirs: &[u8]) -> Result<SharedSecret, Error> {
        let invalid = || Error::from(PeerMisbehaved::InvalidKeyShare);
        let (ciphertext, point) = theirs.split_last_chunk::<32>().ok_or_else(invalid)?;
        let first = Zeroizing::new(self.lattice.decapsulate_slice(ciphertext).map_err(|_| invalid())?);
        let join = |second: &[u8]| Ok([&first[..], second].concat().into());
        agreement::agree(&self.curve, UnparsedPublicKey::new(&X25519, point), invalid(), join)
    }

    fn pub_key(&self) -> &[u8] {
        &self.public
    }

    fn group(&self) -> NamedGroup {
        Kernel.name()
    }
}

impl KeyProvider for Kernel {
    fn load_private_key(&self, key: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, Error> {
        Ok(Arc::new(Key(ecdsa::SigningKey::from_pkcs8_der(key.secret_der()).map_err(failed)?)))
    }
}

impl SigningKey for Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&SCHEME).then(|| Box::new(self.clone()) as _)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for Key {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        let signature: DerSignature = self.0.try_sign(message).map_err(failed)?;
        Ok(signature.as_bytes().to_vec())
    }

    fn scheme(&self) -> SignatureScheme {
        SCHEME
    }
}

fn failed(error: impl ToString) -> Error {
    Error::General(error.to_string())
}

#[cfg(test)]
mod tests {
    use rustls::crypto::aws_lc_rs::kx_group::X25519MLKEM768;

    use super::*;

    #[test]
    fn each_share_is_new_and_agrees_with_aws_lc() {
        let (ours, other) = (Kernel.start().unwrap(), Kernel.start().unwrap());
        assert!(ours.pub_key().chunks(32).zip(other.pub_key().chunks(32)).all(|(a, b)| a != b));
        let theirs = X25519MLKEM768.start_and_complete(ours.pub_key()).unwrap();
        assert_eq!(ours.complete(&theirs.pub_key).unwrap().secret_bytes(), theirs.secret.secret_bytes());
    }

    #[test]
    fn a_share_of_the_wrong_length_or_of_low_order_is_refused() {
        for theirs in [&[][..], &[9; 1119], &[9; 1121], &[0; 1120]] {
            let refusal = Kernel.start().unwrap().complete(theirs).err();
            assert_eq!(refusal, Some(PeerMisbehaved::InvalidKeyShare.into()), "{} bytes", theirs.len());
        }
    }
}
