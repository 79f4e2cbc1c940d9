//! The top-level modules of each crate depend on each other in one direction only. Cargo enforces the same for crates.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// Maps each module to the modules that it refers to.
type DependencyGraph = BTreeMap<String, BTreeSet<String>>;

#[test]
fn top_level_modules_have_no_cycle() {
    let crates_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut edge_count = 0;
    for entry in std::fs::read_dir(crates_directory).unwrap() {
        let source_directory = entry.unwrap().path().join("src");
        // The crate of this test has no `src` directory.
        if !source_directory.exists() {
            continue;
        }
        let graph = read_dependency_graph(&source_directory);
        edge_count += graph.values().map(BTreeSet::len).sum::<usize>();
        assert_eq!(find_cyclic_part(graph), DependencyGraph::new(), "in {}", source_directory.display());
    }
    assert!(edge_count > 100, "only {edge_count} dependencies were found");
}

#[test]
fn cycle_through_re_export_is_found() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::create_dir(directory.path().join("store")).unwrap();
    let files = [
        ("lib.rs", "mod config;\nmod store;\nmod cli;\npub use store::{Lease, read as read_state};"),
        ("config.rs", "use crate::{Result, read_state};"),
        ("store/mod.rs", "fn read() -> super::config::Config {}"),
        ("cli.rs", "use crate::store::Lease; // not crate::cli"),
    ];
    for (name, text) in files {
        std::fs::write(directory.path().join(name), text).unwrap();
    }
    let cyclic_part = find_cyclic_part(read_dependency_graph(directory.path()));
    assert_eq!(Vec::from_iter(cyclic_part.keys()), ["config", "store"]);
}

/// Removes modules with no dependency or no dependent until only those in or between cycles remain.
fn find_cyclic_part(mut graph: DependencyGraph) -> DependencyGraph {
    let is_removable = |graph: &DependencyGraph, module: &String| {
        graph[module].is_empty() || graph.values().all(|dependencies| !dependencies.contains(module))
    };
    while let Some(module) = graph.keys().find(|module| is_removable(&graph, module)).cloned() {
        graph.remove(&module);
        for dependencies in graph.values_mut() {
            dependencies.remove(&module);
        }
    }
    graph
}

fn read_dependency_graph(source_directory: &Path) -> DependencyGraph {
    let mut root_code = String::new();
    // For each module, the names in the crate root that its files use.
    let mut used_names = DependencyGraph::new();
    for path in list_rust_files(source_directory) {
        let code = read_without_comments(&path);
        let relative_path = path.strip_prefix(source_directory).unwrap().with_extension("");
        let segments: Vec<&str> =
            relative_path.iter().map(|segment| segment.to_str().unwrap()).filter(|segment| *segment != "mod").collect();
        if matches!(segments[..], ["lib" | "main"]) {
            root_code = code;
            continue;
        }
        let names = used_names.entry(segments[0].to_owned()).or_default();
        for prefix in ["crate::".to_owned(), "super::".repeat(segments.len())] {
            names.extend(code.split(&prefix).skip(1).flat_map(list_first_segments));
        }
    }
    let mut module_by_name = BTreeMap::new();
    for statement in root_code.split("use ").skip(1).filter_map(|rest| rest.split(';').next()) {
        let words = split_identifiers(statement.trim_start_matches("crate::"));
        if let Some((module, names)) = words.split_first().filter(|(module, _)| used_names.contains_key(**module)) {
            module_by_name.extend(names.iter().map(|name| (*name, *module)));
        }
    }
    module_by_name.extend(used_names.keys().map(|module| (module.as_str(), module.as_str())));
    let mut graph = DependencyGraph::new();
    for (module, names) in &used_names {
        let dependencies = names.iter().filter_map(|name| module_by_name.get(name.as_str()));
        graph.insert(module.clone(), dependencies.filter(|other| *other != module).map(ToString::to_string).collect());
    }
    graph
}

/// Returns the first segment of the path at the start of `code`, or of each path in a list in braces.
fn list_first_segments(code: &str) -> Vec<String> {
    let mut starts = vec![0];
    if code.starts_with('{') {
        let mut depth = 0;
        for (index, character) in code.char_indices() {
            match character {
                '{' => depth += 1,
                '}' if depth == 1 => break,
                '}' => depth -= 1,
                ',' if depth == 1 => starts.push(index),
                _ => {}
            }
        }
    }
    let read_identifier = |start: usize| {
        let rest = code[start..].trim_start_matches(['{', ',']).trim_start();
        rest.chars().take_while(|character| is_identifier_character(*character)).collect()
    };
    starts.into_iter().map(read_identifier).collect()
}

fn split_identifiers(code: &str) -> Vec<&str> {
    code.split(|character| !is_identifier_character(character)).filter(|word| !word.is_empty()).collect()
}

fn is_identifier_character(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn read_without_comments(path: &Path) -> String {
    let text = std::fs::read_to_string(path).unwrap();
    text.lines().filter_map(|line| line.split("//").next()).collect::<Vec<_>>().join("\n")
}

fn list_rust_files(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in std::fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(list_rust_files(&path));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files
}
