//! Fetches the files of a checkpoint. This is ggmill's only network code.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use sha2::{Digest, Sha256};
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, RequestBuilder};

use super::{hf_home, variable};
use crate::common::error::{Doing, Error, Result};
use crate::common::progress::{Progress, Unit};
use crate::source::checkpoint;
use crate::sys::atomic::PendingFile;

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
    name: String,
}

/// The current commit of a model, and those of its files that conversion reads.
pub(super) struct Listing {
    client: Client,
    commit: String,
    files: Vec<String>,
}

fn is_hash(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Client {
    pub fn new(name: &str) -> Self {
        #[allow(
            deprecated,
            reason = "ring has no post-quantum key exchange, but builds in a tenth of AWS-LC's time"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider.into())
            .root_certs(RootCerts::PlatformVerifier);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .timeout_connect(Some(Duration::from_secs(10)))
            .timeout_recv_response(Some(Duration::from_secs(300)))
            .user_agent(concat!("ggmill/", env!("CARGO_PKG_VERSION")));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(hf_home().join("token")).ok());
        Self {
            agent: config.build().into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            token,
            name: name.into(),
        }
    }

    fn authorized<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.token {
            Some(token) => request.header("Authorization", format!("Bearer {}", token.trim())),
            None => request,
        }
    }

    fn explain(&self, error: ureq::Error) -> String {
        match error {
            ureq::Error::StatusCode(status @ (401 | 403 | 404)) => {
                format!("the Hub has no such model, or it is private or gated and needs HF_TOKEN (status {status})")
            }
            other => format!("the request to {} failed: {other}", self.endpoint),
        }
    }

    pub fn list(self) -> Result<Listing, String> {
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }
        #[derive(Deserialize)]
        struct Revision {
            sha: String,
            siblings: Vec<Sibling>,
        }
        let request = self.authorized(
            self.agent
                .get(format!("{}/api/models/{}/revision/main", self.endpoint, self.name)),
        );
        let answer = request
            .call()
            .and_then(|mut response| response.body_mut().read_to_vec())
            .map_err(|error| self.explain(error))?;
        let revision = serde_json::from_slice::<Revision>(&answer)
            .ok()
            .filter(|revision| is_hash(&revision.sha));
        let revision = revision.ok_or_else(|| format!("{} did not answer with a list of files", self.endpoint))?;
        let files = revision
            .siblings
            .into_iter()
            .map(|sibling| sibling.rfilename)
            .filter(|file| checkpoint::reads(file))
            .collect();
        Ok(Listing {
            client: self,
            commit: revision.sha,
            files,
        })
    }
}

impl Listing {
    /// Brings the snapshot up to date, and returns its folder.
    pub fn fetch(&self, repository: &Path, progress: &dyn Progress) -> Result<PathBuf> {
        let snapshot = repository.join("snapshots").join(&self.commit);
        let blobs = repository.join("blobs");
        let refs = repository.join("refs");
        let missing: Vec<_> = self.files.iter().filter(|file| !snapshot.join(file).exists()).collect();
        for folder in [&snapshot, &blobs, &refs] {
            fs::create_dir_all(folder).doing("create the folder", folder)?;
        }
        for file in missing {
            let link = snapshot.join(file);
            let hash = self.fetch_blob(file, &blobs, progress)?;
            let _may_dangle = fs::remove_file(&link);
            std::os::unix::fs::symlink(Path::new("../../blobs").join(hash), &link).doing("create the link", &link)?;
        }
        // Written last, so that a cache with this reference has the whole checkpoint.
        let reference = refs.join("main");
        if fs::read_to_string(&reference).ok().as_ref() != Some(&self.commit) {
            PendingFile::write_whole(&reference, self.commit.as_bytes())?;
        }
        Ok(snapshot)
    }

    /// Returns the hash by which the cache knows the file.
    fn fetch_blob(&self, file: &str, blobs: &Path, progress: &dyn Progress) -> Result<String> {
        let client = &self.client;
        let url = format!("{}/{}/resolve/{}/{file}", client.endpoint, client.name, self.commit);
        let fault = |problem: String| Error::file(&Path::new(&client.name).join(file), problem);

        let head = client
            .authorized(client.agent.head(&url))
            .config()
            .max_redirects(0)
            .build()
            .call();
        let head = head.map_err(|error| fault(client.explain(error)))?;
        let tag = ["x-linked-etag", "etag"]
            .iter()
            .find_map(|name| head.headers().get(*name)?.to_str().ok());
        let hash = tag
            .map(|tag| tag.trim_start_matches("W/").trim_matches('"'))
            .filter(|hash| is_hash(hash));
        let hash = hash.ok_or_else(|| fault("the Hub gave no hash for it".into()))?;
        let blob = blobs.join(hash);
        if blob.exists() {
            return Ok(hash.into());
        }

        let body = client
            .authorized(client.agent.get(&url))
            .call()
            .map_err(|error| fault(client.explain(error)))?
            .into_body();
        progress.begin(
            &format!("Fetching {file}"),
            body.content_length().unwrap_or(0),
            Unit::Bytes,
        );
        let mut reader = body.into_reader();
        let pending = PendingFile::create(&blob)?;
        let mut digest = Sha256::new();
        let mut buffer = vec![0; 1 << 20];
        while let len @ 1.. = reader
            .read(&mut buffer)
            .map_err(|error| fault(format!("the download broke off: {error}")))?
        {
            pending.file().write_all(&buffer[..len]).doing("write", &blob)?;
            digest.update(&buffer[..len]);
            progress.advance(len as u64);
        }
        progress.end();
        // Large files go by their SHA-256; small ones by a Git hash, which is shorter.
        if hash.len() == 64 && hex::encode(digest.finalize()) != hash {
            return Err(fault("the download does not match its SHA-256; try again".into()));
        }
        PendingFile::commit(vec![pending])?;
        Ok(hash.into())
    }
}
