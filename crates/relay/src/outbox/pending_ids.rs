//! Lists the ids of the pending rows, in order.

use outboxd_core::RowId;

use super::Outbox;
use crate::Result;
use crate::sql::{Session, Sql, sql};

impl Outbox {
    /// Returns at most `limit` ids of pending rows. `direction` is `""` for ascending order, or `" DESC"`.
    pub async fn list_pending_ids(
        &self,
        session: &mut Session,
        direction: &'static str,
        limit: usize,
    ) -> Result<Vec<RowId>> {
        let mut ids = Vec::new();
        let collect_id = |id| {
            ids.push(id);
            Ok(())
        };
        self.scan_pending_ids(session, direction, limit, collect_id).await?;
        Ok(ids)
    }

    /// Like [`Self::list_pending_ids`], but passes each id to `visit`.
    pub(super) async fn scan_pending_ids(
        &self,
        session: &mut Session,
        direction: &'static str,
        limit: usize,
        visit: impl FnMut(RowId) -> Result<()> + Send,
    ) -> Result<()> {
        let query = self.build_pending_ids_query(session, direction, limit);
        self.row_decoder.scan_row_ids(session, &query, visit).await
    }

    fn build_pending_ids_query(&self, session: &Session, direction: &'static str, limit: usize) -> Sql {
        let Self { table, order, progress, row_decoder, .. } = self;
        let table = &table.sql;
        let id = row_decoder.build_id_expression();
        let build_order_by = |source: &Sql| order.build_order_by(source, direction);
        let build_select = |columns: &Sql, source: &Sql, condition: &Sql, order: Sql| {
            let template = "SELECT {columns} FROM {source} WHERE {condition} ORDER BY {order} LIMIT {limit}";
            sql!(template, columns, source, condition, order, limit)
        };
        match (
            session.dialect.insertion_order.filter(|_| order.is_unknown),
            progress.build_pending_conditions().as_slice(),
        ) {
            (Some(insertion_order), _) => {
                build_select(&id, table, &progress.build_pending_condition(), sql!(insertion_order, direction))
            }
            (None, [condition]) => build_select(&id, table, condition, build_order_by(table)),
            (None, conditions) => {
                let columns = &Sql::join(order.columns.iter().map(|column| &column.sql), ", ");
                let build_subquery = |condition| {
                    sql!(
                        "SELECT * FROM ({select}) AS branch",
                        select = build_select(columns, table, condition, build_order_by(table))
                    )
                };
                let union =
                    sql!("({all}) AS pending", all = Sql::join(conditions.iter().map(build_subquery), " UNION ALL "));
                build_select(&id, &union, &"TRUE".into(), build_order_by(&"pending".into()))
            }
        }
    }
}
