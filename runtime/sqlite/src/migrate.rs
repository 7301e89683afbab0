//! Bringing a component's tables up to date, in either database.

use aenv_model::{Error, Result};
use sqlx::migrate::{Migrate, MigrateError, Migration, MigrationType, Migrator};
use sqlx::{AssertSqlSafe, Database, Pool, SqlSafeStr};

/// Migration `n` is the `n`th of `scripts`. One that has been released is never changed.
pub async fn migrate<D: Database>(
    pool: &Pool<D>,
    component: &str,
    scripts: impl Iterator<Item = String>,
) -> Result<()>
where
    D::Connection: Migrate,
{
    let migration = |(version, script): (i64, String)| {
        let description = component.to_owned().into();
        Migration::new(
            version,
            description,
            MigrationType::Simple,
            AssertSqlSafe(script).into_sql_str(),
            false,
        )
    };
    let mut migrator = Migrator::with_migrations((1..).zip(scripts).map(migration).collect());
    migrator.dangerous_set_table_name(format!("{component}_migrations"));
    migrator.run(pool).await.map_err(|error| match error {
        MigrateError::VersionMissing(version) => Error::conflict(format!(
            "this home was written by a newer aenv (its {component} tables have had migration {version}, which this \
             aenv does not know): upgrade aenv, or use another AENV_HOME"
        )),
        MigrateError::Execute(error) | MigrateError::ExecuteMigration(error, _) => error.into(),
        error => Error::internal(format!("cannot migrate the {component} tables: {error}")),
    })
}
