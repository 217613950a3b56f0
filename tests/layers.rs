//! The library's files form layers: no cycle of imports, and none that reaches up.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Attribute, ItemMod, ItemUse, UseTree, Visibility};

/// Lowest first. A top-level module may import only from those before it.
const LAYERS: &str = "sync region hull oneshot access device mode options error reason limits stats os constraints doorbell \
    tree monitor per_process notice trace entry registrar store budget explanation engine fork reaper budget_handle settings workers pending \
    revocation registration owned cache metrics pieces backend model";

/// The names from the crate's root down.
type ItemPath = Vec<String>;

/// What one file names.
#[derive(Default)]
struct File {
    module: ItemPath,
    imports: Vec<ItemPath>,
    /// Passing an item on is no use of it.
    reexports: Vec<ItemPath>,
}

impl File {
    fn absolute(&self, path: ItemPath) -> ItemPath {
        let mut absolute = self.module.clone();
        for name in path {
            match name.as_str() {
                "crate" => absolute.clear(),
                "super" => _ = absolute.pop(),
                "self" => {}
                _ => absolute.push(name),
            }
        }
        absolute
    }
}

fn leaves(tree: &UseTree, mut prefix: ItemPath) -> Vec<ItemPath> {
    match tree {
        UseTree::Path(path) => {
            prefix.push(path.ident.to_string());
            return leaves(&path.tree, prefix);
        }
        UseTree::Group(group) => {
            return group.items.iter().flat_map(|tree| leaves(tree, prefix.clone())).collect();
        }
        UseTree::Name(name) => prefix.push(name.ident.to_string()),
        UseTree::Rename(rename) => prefix.push(rename.ident.to_string()),
        UseTree::Glob(_) => {}
    }
    vec![prefix]
}

fn is_for_docs(attribute: &Attribute) -> bool {
    attribute.meta.require_list().is_ok_and(|list| list.tokens.to_string() == "doc")
}

impl Visit<'_> for File {
    fn visit_item_use(&mut self, item: &ItemUse) {
        for path in leaves(&item.tree, Vec::new())
            .into_iter()
            .map(|path| self.absolute(path))
            .collect::<Vec<_>>()
        {
            match item.vis {
                _ if item.attrs.iter().any(is_for_docs) => {}
                Visibility::Inherited => self.imports.push(path),
                _ => self.reexports.push(path),
            }
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let names: ItemPath = path.segments.iter().map(|part| part.ident.to_string()).collect();
        if names.len() > 1 && ["crate", "super"].contains(&names[0].as_str()) {
            self.imports.push(self.absolute(names));
        }
        visit::visit_path(self, path);
    }

    /// The inline modules are tests.
    fn visit_item_mod(&mut self, _: &ItemMod) {}
}

fn parse(module: ItemPath, source: &str) -> (ItemPath, File) {
    let mut file = File { module: module.clone(), ..File::default() };
    file.visit_file(&syn::parse_file(source).unwrap());
    (module, file)
}

fn read(path: &Path, mut module: ItemPath, files: &mut BTreeMap<ItemPath, File>) {
    match path.file_stem().unwrap().to_str().unwrap() {
        "tests" => return,
        "src" | "lib" | "mod" => {}
        name => module.push(name.into()),
    }
    match fs::read_dir(path) {
        Ok(entries) => {
            entries.for_each(|entry| read(&entry.unwrap().path(), module.clone(), files))
        }
        Err(_) => files.extend([parse(module, &fs::read_to_string(path).unwrap())]),
    }
}

/// The file that defines the item at `path`.
fn home<'a>(path: &[String], files: &'a BTreeMap<ItemPath, File>) -> &'a ItemPath {
    let (module, file) =
        (0..=path.len()).rev().find_map(|len| files.get_key_value(&path[..len])).unwrap();
    let passed_on = file.reexports.iter().find(|item| item.last() == path.get(module.len()));
    passed_on.filter(|item| *item != path).map_or(module, |item| home(item, files))
}

fn faults(files: &BTreeMap<ItemPath, File>) -> Vec<String> {
    let mut uses: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
    let mut faults = Vec::new();
    let layer = |module: &ItemPath| {
        let position = LAYERS.split_whitespace().position(|layer| layer == module[0]);
        position.unwrap_or_else(|| panic!("{} has no place in LAYERS", module[0]))
    };
    for (module, file) in files.iter().filter(|(module, _)| !module.is_empty()) {
        let used = file.imports.iter().map(|path| home(path, files));
        for used in used.filter(|used| *used != module && !used.is_empty()) {
            if uses.entry(module).or_default().insert(used) && layer(used) > layer(module) {
                faults.push(format!("{} imports {}", module.join("::"), used.join("::")));
            }
        }
    }
    // What is left after peeling off each file that uses none of the rest is in or above a cycle.
    while let Some(free) =
        uses.iter().find(|(_, used)| used.iter().all(|used| !uses.contains_key(used)))
    {
        uses.remove(*free.0);
    }
    if !uses.is_empty() {
        let names: Vec<_> = uses.keys().map(|module| module.join("::")).collect();
        faults.push(format!("a cycle among {}", names.join(", ")));
    }
    faults
}

#[test]
fn no_import_reaches_up_or_goes_round() {
    let mut files = BTreeMap::new();
    read(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), Vec::new(), &mut files);
    assert_eq!(faults(&files), [""; 0]);

    // The control: the same sources with one more import, through the crate's root.
    let monitor = vec!["monitor".to_owned(), "watch".to_owned()];
    files.extend([parse(monitor, "use crate::Registration;")]);
    let found = faults(&files);
    assert_eq!(found[0], "monitor::watch imports registration");
    assert!(found[1].starts_with("a cycle among") && found[1].contains("monitor::watch"));
}
