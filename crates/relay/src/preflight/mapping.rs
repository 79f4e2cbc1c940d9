//! Checks the column mapping and the status values against the table's data.

use super::{CheckContext, Severity, Violation};
use crate::Result;
use crate::outbox::{Impact, Question, combine_questions, find_first_setting};
use crate::sql::Session;

/// Returns at most one violation of each severity, so that an error lists all its settings in one block.
pub async fn check(session: &mut Session, context: &CheckContext<'_>) -> Result<Vec<Violation>> {
    let CheckContext { config, outbox, is_first_run, .. } = *context;
    let mut groups: Vec<(Severity, Vec<Question>)> = Vec::new();
    for question in outbox.find_mapping_questions(session, config, is_first_run).await? {
        let severity = get_severity(question.impact, is_first_run);
        match groups.iter_mut().find(|(group_severity, _)| *group_severity == severity) {
            Some((_, questions)) => questions.push(question),
            None => groups.push((severity, vec![question])),
        }
    }
    let mut violations = Vec::new();
    for (severity, questions) in groups {
        let finding = combine_questions(&outbox.table, config, &questions);
        let setting = find_first_setting(&questions);
        violations.push(Violation { setting, ..Violation::new(severity, finding.code, finding.message, finding.hint) });
    }
    Ok(violations)
}

fn get_severity(impact: Impact, is_first_run: bool) -> Severity {
    match impact {
        Impact::Suspicious => Severity::Warning,
        _ if is_first_run => Severity::FirstRun,
        Impact::Misread => Severity::FirstRun,
        Impact::UnsafePrune => Severity::Prune,
        Impact::EventLoss | Impact::Unreadable => Severity::Fatal,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn severity_depends_on_impact_and_first_run() {
        for (impact, expected_on_first_run, expected_later) in [
            (Impact::Suspicious, Severity::Warning, Severity::Warning),
            (Impact::Misread, Severity::FirstRun, Severity::FirstRun),
            (Impact::UnsafePrune, Severity::FirstRun, Severity::Prune),
            (Impact::EventLoss, Severity::FirstRun, Severity::Fatal),
            (Impact::Unreadable, Severity::FirstRun, Severity::Fatal),
        ] {
            assert_eq!(get_severity(impact, true), expected_on_first_run, "{impact:?}");
            assert_eq!(get_severity(impact, false), expected_later, "{impact:?}");
        }
    }
}
