//! Managed services, which do not allow the statements that change a self-hosted server's settings.

use super::find_code_literal;
use crate::sql::{Cell, FromRow, define_row};
use crate::{Finding, Result};

/// The operator of the database server.
#[derive(Clone, Copy, PartialEq)]
pub enum HostingProvider {
    /// Any server that is not a recognised managed service.
    SelfHosted,
    /// Amazon RDS, including Aurora.
    Rds,
    /// Azure Database for PostgreSQL or MySQL.
    Azure,
    /// Google Cloud SQL.
    CloudSql,
}

define_row! {
    struct RiskRow {
        code: String,
        message: String,
        self_hosted_hint: String,
        /// NULL, like `safe_value`, if the risk is not a server parameter.
        parameter_name: Option<String>,
        safe_value: Option<String>,
    }
}

impl HostingProvider {
    /// Returns a hint for setting the parameter `name` to `value` on this service, or `self_hosted_hint`.
    pub fn describe_parameter_change(self, name: &str, value: &str, self_hosted_hint: &str) -> String {
        match self {
            Self::SelfHosted => self_hosted_hint.to_owned(),
            Self::Rds => format!("Set {name} to {value} in the RDS parameter group (on Aurora, the cluster's)"),
            Self::Azure => format!("Set the Azure server parameter {name} to {value}"),
            Self::CloudSql => format!("Set the Cloud SQL database flag {name} to {value}"),
        }
    }

    /// Parses `cells`, which is a row of the query `query_text`, such as an `unsafe_settings.sql`.
    pub fn parse_risk_row(self, query_text: &'static str, cells: &[Cell<'_>]) -> Result<Finding> {
        let row = RiskRow::from_row(cells)?;
        let hint = match row.parameter_name.zip(row.safe_value) {
            Some((name, value)) => self.describe_parameter_change(&name, &value, &row.self_hosted_hint),
            None => row.self_hosted_hint,
        };
        Ok(Finding::new_warning(find_code_literal(query_text, &row.code)?, row.message, hint))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_parameter_gets_the_hint_of_a_managed_service() {
        let mut cells = ["fsync_off", "message", "hint", "fsync", "on"].map(|text| Cell::Bytes(text.as_bytes()));
        let parse_row = |cells: &[Cell<'_>]| HostingProvider::Azure.parse_risk_row("SELECT 'fsync_off'", cells);
        let expected = Finding::new_warning("fsync_off", "message", "Set the Azure server parameter fsync to on");
        assert_eq!(parse_row(&cells), Ok(expected));
        cells[3..].fill(Cell::Null);
        assert_eq!(parse_row(&cells), Ok(Finding::new_warning("fsync_off", "message", "hint")));
    }
}
