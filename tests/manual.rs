//! The manual's table of settings is made from their declarations. `make generated` rewrites it.

use std::{env, fs};

use pincache::Setting;

const HEAD: &str = "| Setting | Meaning | Default | Belongs to |\n|---|---|---|---|\n";

#[test]
fn the_table_of_settings_matches_their_declarations() {
    let row = |setting: &Setting| {
        let default = setting.default.unwrap_or("see below");
        let owner = if setting.belongs_to_budget { "the budget" } else { "the cache" };
        format!("| `{}` | {} | {default} | {owner} |\n", setting.name, setting.summary)
    };
    let rows: String = Setting::all().iter().map(row).collect();

    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/settings.md");
    let page = fs::read_to_string(path).unwrap();
    let (before, rest) = page.split_once(HEAD).expect("the page has the table");
    let (_, after) = rest.split_once("\n\n").expect("the table ends");
    let expected = format!("{before}{HEAD}{rows}\n{after}");
    if env::var_os("REWRITE_GENERATED").is_some() {
        fs::write(path, expected).unwrap();
    } else {
        assert!(page == expected, "docs/settings.md is out of date: run `make generated`");
    }
}
