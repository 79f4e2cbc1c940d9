//! A thin abstraction over the database drivers, so that each piece of database logic is written once.

mod connector;
mod dialect;
mod guard;
mod row;
mod session;
mod statement;
pub mod table_checks;
mod value_type;

pub use connector::Connector;
pub use dialect::{ColumnType, Dialect, LargeObjectSql, ValueSizeLimit};
pub use guard::{build_lease_lost_error, require_guard};
pub(crate) use row::define_row;
pub use row::{FromCell, FromRow, decode_next_cell};
pub use session::{Cell, Cells, Connection, RowVisitor, Session, catch_decoding_panic};
pub(crate) use statement::sql;
pub use statement::{Sql, Value, encode_binary};
pub use table_checks::TableChecks;
pub use value_type::{ValueType, parse_type_modifiers};
