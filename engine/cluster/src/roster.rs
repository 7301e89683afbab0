//! A node's row in the database. The node runs these statements itself, or has a gateway run them.
//!
//! A node that stops with pauses that only its home has is *parked*: its lease has no end, so that it is not given up
//! and its next process carries on with them.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use sqlx::Row;
use sqlx::any::AnyRow;

use crate::database::Query;
use crate::protocol::NodeAt;

/// Makes a statement on a node's row give what [`Reply::read`] reads.
macro_rules! replying {
    ($statement:literal) => {
        concat!(
            $statement,
            " RETURNING epoch, (SELECT epoch FROM cluster_scheduler), (SELECT secret FROM cluster_scheduler),
            (SELECT expires_at > now() FROM cluster_scheduler), (SELECT coalesce(json_agg(witness), '[]')::text
            FROM (SELECT epoch, address FROM cluster_nodes WHERE NOT lost AND expires_at <> 'infinity' ORDER BY epoch LIMIT 5)
            AS witness), expires_at = 'infinity'"
        )
    };
}

const CARRY_ON: &str = replying!(
    "UPDATE cluster_nodes
    SET address = $3, record = $4, expires_at = now() + $5 * interval '1 second', leaving = false
    WHERE name = $1 AND home = $2 AND NOT lost"
);
const JOIN: &str = replying!(
    "INSERT INTO cluster_nodes AS old
    VALUES ($1, $2, $3, $4, nextval('cluster_epochs'), now() + $5 * interval '1 second')
    ON CONFLICT (name) DO UPDATE SET home = $2, address = $3, record = $4, epoch = excluded.epoch,
        expires_at = excluded.expires_at, lost = false, leaving = false
    WHERE old.lost OR old.home = $2 OR old.expires_at = 'infinity'"
);
const RENEW: &str = replying!(
    "UPDATE cluster_nodes SET expires_at = greatest(expires_at, now() + $1 * interval '1 second')
    WHERE epoch = $2 AND NOT lost"
);
const LEAVE: &str =
    replying!("UPDATE cluster_nodes SET leaving = true WHERE epoch = $1 AND NOT lost");
const PARK: &str = replying!(
    "UPDATE cluster_nodes SET expires_at = 'infinity' WHERE epoch = $1 AND leaving AND NOT lost"
);

/// One that is not granted has no reply.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Petition {
    /// A process that restarts before its loss is noticed keeps its epoch, and so its sandboxes.
    CarryOn(Listing),
    Join(Listing),
    Renew {
        epoch: i64,
        lease_seconds: f64,
    },
    /// It is granted until the sandboxes have been moved.
    Leave {
        epoch: i64,
    },
    /// For one that is leaving.
    Park {
        epoch: i64,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub name: String,
    pub home: String,
    pub address: String,
    /// A [`NodeRecord`](crate::protocol::NodeRecord), which a gateway passes on unread.
    pub record: String,
    pub lease_seconds: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Reply {
    pub membership: Membership,
    pub has_scheduler: bool,
    #[serde(default)]
    pub is_parked: bool,
}

/// What a node knows from the database. It is kept in the home, for a process that starts while that is away.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub secret: String,
    pub epoch: i64,
    pub scheduler_epoch: i64,
    /// The cluster's oldest nodes, which may include this one.
    pub witnesses: Vec<NodeAt>,
}

impl Petition {
    pub fn statement(&self) -> Query<'static> {
        let listed = |statement: &'static str, listing: &Listing| {
            let texts = [
                &listing.name,
                &listing.home,
                &listing.address,
                &listing.record,
            ];
            let query = texts
                .into_iter()
                .cloned()
                .fold(sqlx::query(statement), Query::bind);
            query.bind(listing.lease_seconds)
        };
        match self {
            Self::CarryOn(listing) => listed(CARRY_ON, listing),
            Self::Join(listing) => listed(JOIN, listing),
            Self::Renew {
                epoch,
                lease_seconds,
            } => sqlx::query(RENEW).bind(*lease_seconds).bind(*epoch),
            Self::Leave { epoch } => sqlx::query(LEAVE).bind(*epoch),
            Self::Park { epoch } => sqlx::query(PARK).bind(*epoch),
        }
    }
}

impl Reply {
    pub fn read(row: AnyRow) -> Result<Self> {
        let membership = Membership {
            epoch: row.try_get(0)?,
            scheduler_epoch: row.try_get(1)?,
            secret: row.try_get(2)?,
            witnesses: serde_json::from_str(&row.try_get::<String, _>(4)?)?,
        };
        Ok(Self {
            membership,
            has_scheduler: row.try_get(3)?,
            is_parked: row.try_get(5)?,
        })
    }
}
