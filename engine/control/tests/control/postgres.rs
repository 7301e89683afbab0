//! Runs this whole suite again with its catalogs in a real PostgreSQL.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use sqlx::{AnyPool, AssertSqlSafe};

const SOCKET_FOLDER: &str = "AENV_TEST_POSTGRES";
const NOBODY: u32 = 65534;

/// In the second run, a schema for each home.
pub async fn catalog_of(home: &Path) -> Option<AnyPool> {
    let socket = std::env::var(SOCKET_FOLDER).ok()?;
    let schema = format!("s{}", hex::encode(home.file_name()?.as_encoded_bytes()));
    let url = format!(
        "postgres://aenv@localhost/postgres?host={socket}&options=-csearch_path%3D{schema}"
    );
    let pool = aenv_control::catalog_options().connect(&url).await.unwrap();
    sqlx::query(AssertSqlSafe(format!(
        "CREATE SCHEMA IF NOT EXISTS {schema}"
    )))
    .execute(&pool)
    .await
    .unwrap();
    Some(pool)
}

#[test]
#[ignore = "needs PostgreSQL, which tests/setup.d/cluster.sh installs"]
fn the_suite_passes_on_postgresql() {
    let cache = PathBuf::from(std::env::var("AENV_CACHE_DIR").unwrap_or("/var/cache/aenv".into()));
    let programs = cache.join("postgres/bin");
    assert!(
        programs.exists(),
        "PostgreSQL is missing from {}: run tests/setup.d/cluster.sh",
        programs.display()
    );
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, std::fs::Permissions::from_mode(0o777)).unwrap();
    let run = |program: &str, args: &str| {
        let mut command = Command::new(programs.join(program));
        if folder.path().metadata().unwrap().uid() == 0 {
            command.uid(NOBODY).gid(NOBODY);
        }
        let done = command
            .args(args.split(' '))
            .env("PGDATA", "data")
            .current_dir(&folder)
            .output()
            .unwrap();
        assert!(done.status.success(), "{program}: {done:?}");
    };
    // Like most databases, and unlike SQLite, it sorts text as a language does.
    run(
        "initdb",
        "--username=aenv --no-sync --encoding=UTF8 --locale=C --locale-provider=icu --icu-locale=en",
    );
    let socket = folder.path().display();
    let settings =
        format!("listen_addresses = ''\nunix_socket_directories = '{socket}'\nfsync = off\n");
    std::fs::write(folder.path().join("data/postgresql.auto.conf"), settings).unwrap();
    run("pg_ctl", "start --log=log");
    let mut suite = Command::new(std::env::current_exe().unwrap());
    let done = suite.env(SOCKET_FOLDER, folder.path()).output();
    run("pg_ctl", "stop --mode=immediate");
    let done = done.unwrap();
    assert!(
        done.status.success(),
        "{}",
        String::from_utf8_lossy(&done.stdout)
    );
}
