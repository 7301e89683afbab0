//! The test cases of KDL's specification, from <https://github.com/kdl-org/kdl>.
//!
//! `AENV_TEST_KDL_CASES` names a folder in which `v1` is `tests/test_cases` of the branch `release/v1`, and `v2` is that
//! of `main`. A case in `input` is valid if `expected_kdl` has a file of its name.

use std::path::{Path, PathBuf};

use kdl::KdlDocument;

/// Its name has a `#`, which KDL 1 allows without quotes and this language does not.
const NEEDS_QUOTES: &str = "v1/input/unusual_chars_in_bare_id.kdl";

#[test]
#[ignore = "needs the KDL specification's test cases in the folder that AENV_TEST_KDL_CASES names"]
fn invalid_cases_are_refused_and_valid_ones_accepted() {
    let cases = PathBuf::from(
        std::env::var_os("AENV_TEST_KDL_CASES").expect("AENV_TEST_KDL_CASES is not set"),
    );
    let mut wrong = check(&cases.join("v1"), |text| {
        KdlDocument::parse_v2(text).is_ok()
    });
    wrong.extend(check(&cases.join("v2"), |text| {
        KdlDocument::parse_v1(text).is_ok()
    }));
    assert!(wrong.is_empty(), "{wrong:#?}");
}

/// Prints how many cases had each outcome, and returns those with a wrong one.
fn check(folder: &Path, other_version_allows: fn(&str) -> bool) -> Vec<PathBuf> {
    let mut counts = std::collections::BTreeMap::new();
    let mut wrong = Vec::new();
    for entry in folder.join("input").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let text = std::fs::read_to_string(&path).unwrap();
        let is_valid = folder
            .join("expected_kdl")
            .join(path.file_name().unwrap())
            .exists();
        // Formatting checks the syntax alone, and the cases' statements are not this language's.
        let errors = aenv_dsl::format_file(&path)
            .err()
            .map(|errors| errors.to_string());
        let outcome = match (is_valid, errors) {
            (true, None) => Ok("valid, accepted"),
            (true, Some(errors))
                if errors.contains("no meaning in this language")
                    || path.ends_with(NEEDS_QUOTES) =>
            {
                Ok("valid, but not part of this language")
            }
            (true, Some(_)) => Err("valid, refused"),
            (false, Some(_)) => Ok("invalid, refused"),
            (false, None) if other_version_allows(&text) => {
                Ok("invalid, but valid in the other version")
            }
            (false, None) => Err("invalid, accepted"),
        };
        *counts.entry(outcome).or_insert(0) += 1;
        if outcome.is_err() {
            wrong.push(path);
        }
    }
    assert!(!counts.is_empty(), "{} has no cases", folder.display());
    println!("{}: {counts:#?}", folder.display());
    wrong
}
