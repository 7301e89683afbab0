//! The session: a gRPC server of ours, whose one connection runs inside a call to BuildKit.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use buildkit_proto::health::health_check_response::ServingStatus;
use buildkit_proto::health::health_server::{Health, HealthServer};
use buildkit_proto::health::{
    HealthCheckRequest, HealthCheckResponse, HealthListRequest, HealthListResponse,
};
use buildkit_proto::moby::buildkit::secrets::v1::secrets_server::{Secrets, SecretsServer};
use buildkit_proto::moby::buildkit::secrets::v1::{GetSecretRequest, GetSecretResponse};
use buildkit_proto::moby::buildkit::v1::BytesMessage;
use buildkit_proto::moby::buildkit::v1::control_client::ControlClient;
use buildkit_proto::moby::filesync::v1 as filesync;
use buildkit_proto::moby::filesync::v1::auth_server::{Auth, AuthServer};
use buildkit_proto::moby::filesync::v1::file_send_server::{FileSend, FileSendServer};
use buildkit_proto::moby::filesync::v1::file_sync_server::FileSyncServer;
use futures::stream::{self, BoxStream};
use futures::{FutureExt, StreamExt};
use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio_util::io::ReaderStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::metadata::MetadataValue;
use tonic::transport::{Channel, Server};
use tonic::{Request, Response, Status, Streaming};

use crate::Logins;
use crate::daemon::LARGEST_MESSAGE;
use crate::files::Files;

const PIPE_BYTES: usize = 256 << 10;
const METHODS: [&str; 5] = [
    "/moby.buildkit.secrets.v1.Secrets/GetSecret",
    "/grpc.health.v1.Health/Check",
    "/moby.filesync.v1.Auth/Credentials",
    "/moby.filesync.v1.FileSend/DiffCopy",
    "/moby.filesync.v1.FileSync/DiffCopy",
];

type Answer<T> = Result<Response<T>, Status>;

pub struct Session {
    pub id: String,
    pub files: Files,
    /// Where an exported archive goes.
    pub output: PathBuf,
    pub logins: Option<Logins>,
    pub secrets: BTreeMap<String, String>,
}

impl Session {
    /// It lasts until the handle is dropped. If it breaks, the build fails and says so.
    pub fn open(self, control: ControlClient<Channel>) -> AbortOnDropHandle<()> {
        let (ours, theirs) = tokio::io::duplex(PIPE_BYTES);
        let server = Server::builder()
            .add_service(HealthServer::new(Alive))
            .add_service(AuthServer::new(Registries(self.logins)))
            .add_service(
                FileSendServer::new(Export(self.output)).max_decoding_message_size(LARGEST_MESSAGE),
            )
            .add_service(SecretsServer::new(Given(self.secrets)))
            .add_service(FileSyncServer::new(self.files))
            .serve_with_incoming(stream::iter([io::Result::Ok(ours)]).chain(stream::pending()));
        let tunnel = tunnel(self.id, control, theirs).boxed();
        AbortOnDropHandle::new(tokio::spawn(
            futures::future::select(server.boxed(), tunnel).map(drop),
        ))
    }
}

async fn tunnel(
    id: String,
    mut control: ControlClient<Channel>,
    pipe: DuplexStream,
) -> Result<(), Status> {
    let (reader, mut writer) = tokio::io::split(pipe);
    let outgoing = ReaderStream::with_capacity(reader, PIPE_BYTES);
    let outgoing = outgoing.filter_map(|bytes| {
        std::future::ready(bytes.ok().map(|it| BytesMessage { data: it.into() }))
    });
    let mut request = Request::new(outgoing);
    let id: MetadataValue<_> = id
        .parse()
        .map_err(|_| Status::internal("a session's id is ASCII"))?;
    let metadata = request.metadata_mut();
    // Under a key that it has seen, BuildKit would take a file of the same size and time for unchanged.
    metadata.insert("x-docker-expose-session-sharedkey", id.clone());
    metadata.insert("x-docker-expose-session-uuid", id);
    metadata.insert(
        "x-docker-expose-session-name",
        MetadataValue::from_static("aenv"),
    );
    for method in METHODS {
        metadata.append(
            "x-docker-expose-session-grpc-method",
            MetadataValue::from_static(method),
        );
    }
    let mut incoming = control.session(request).await?.into_inner();
    while let Some(message) = incoming.message().await? {
        writer.write_all(&message.data).await?;
    }
    Ok(())
}

struct Export(PathBuf);

#[tonic::async_trait]
impl FileSend for Export {
    type DiffCopyStream = BoxStream<'static, Result<filesync::BytesMessage, Status>>;

    async fn diff_copy(
        &self,
        request: Request<Streaming<filesync::BytesMessage>>,
    ) -> Answer<Self::DiffCopyStream> {
        let mut pieces = request.into_inner();
        let mut file = tokio::fs::File::create(&self.0).await?;
        while let Some(piece) = pieces.message().await? {
            file.write_all(&piece.data).await?;
        }
        file.flush().await?;
        Ok(Response::new(stream::empty().boxed()))
    }
}

struct Given(BTreeMap<String, String>);

#[tonic::async_trait]
impl Secrets for Given {
    async fn get_secret(&self, request: Request<GetSecretRequest>) -> Answer<GetSecretResponse> {
        let id = request.into_inner().id;
        // A Dockerfile usually spells in lower case what is a variable in upper case.
        let value = self.0.get(&id).or_else(|| self.0.get(&id.to_uppercase()));
        let data = value.ok_or_else(|| Status::not_found(id))?.clone().into();
        Ok(Response::new(GetSecretResponse { data }))
    }
}

struct Registries(Option<Logins>);

/// Refused the calls about tokens, BuildKit asks for credentials and gets tokens by itself.
#[tonic::async_trait]
impl Auth for Registries {
    async fn credentials(
        &self,
        request: Request<filesync::CredentialsRequest>,
    ) -> Answer<filesync::CredentialsResponse> {
        let login = match &self.0 {
            Some(logins) => logins(request.into_inner().host).await,
            None => None,
        };
        let (username, secret) = login.unwrap_or_default();
        Ok(Response::new(filesync::CredentialsResponse {
            username,
            secret,
        }))
    }

    async fn fetch_token(
        &self,
        _: Request<filesync::FetchTokenRequest>,
    ) -> Answer<filesync::FetchTokenResponse> {
        Err(Status::unimplemented("use Credentials"))
    }

    async fn get_token_authority(
        &self,
        _: Request<filesync::GetTokenAuthorityRequest>,
    ) -> Answer<filesync::GetTokenAuthorityResponse> {
        Err(Status::unimplemented("use Credentials"))
    }

    async fn verify_token_authority(
        &self,
        _: Request<filesync::VerifyTokenAuthorityRequest>,
    ) -> Answer<filesync::VerifyTokenAuthorityResponse> {
        Err(Status::unimplemented("use Credentials"))
    }
}

struct Alive;

#[tonic::async_trait]
impl Health for Alive {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(&self, _: Request<HealthCheckRequest>) -> Answer<HealthCheckResponse> {
        Ok(Response::new(HealthCheckResponse {
            status: ServingStatus::Serving.into(),
        }))
    }

    async fn list(&self, _: Request<HealthListRequest>) -> Answer<HealthListResponse> {
        Err(Status::unimplemented("use Check"))
    }

    async fn watch(&self, _: Request<HealthCheckRequest>) -> Answer<Self::WatchStream> {
        Err(Status::unimplemented("use Check"))
    }
}
