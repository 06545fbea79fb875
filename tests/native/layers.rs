//! The shape of the source: imports point one way.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use syn::visit::Visit;

const SOURCE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/crates/ublk-crypt/src");
/// Each may import only those after it.
const LAYERS: [&str; 14] = [
    "cli", "boot", "docker", "volumes", "unlock", "transfer", "daemon", "frontend", "queue",
    "volume", "luks", "secret", "sys", "error",
];

type ModulePath = Vec<String>;

/// What one file imports, outside its tests, and what it re-exports under which name.
#[derive(Default)]
struct Imports {
    module: ModulePath,
    used: Vec<ModulePath>,
    exported: BTreeMap<String, ModulePath>,
}

impl Imports {
    fn absolute(&self, path: ModulePath) -> ModulePath {
        path.into_iter().fold(self.module.clone(), |mut whole, part| {
            match &*part {
                "crate" => whole.clear(),
                "super" => drop(whole.pop()),
                "self" => {}
                _ => whole.push(part),
            }
            whole
        })
    }

    fn add(&mut self, tree: &syn::UseTree, mut path: ModulePath, public: bool) {
        let (ident, name) = match tree {
            syn::UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.add(&step.tree, path, public);
            }
            syn::UseTree::Group(group) => {
                return group.items.iter().for_each(|item| self.add(item, path.clone(), public));
            }
            syn::UseTree::Glob(_) => return self.used.push(self.absolute(path)),
            syn::UseTree::Name(it) => (&it.ident, &it.ident),
            syn::UseTree::Rename(it) => (&it.ident, &it.rename),
        };
        path.push(ident.to_string());
        match public {
            true => drop(self.exported.insert(name.to_string(), self.absolute(path))),
            false => self.used.push(self.absolute(path)),
        }
    }
}

impl Visit<'_> for Imports {
    fn visit_item_use(&mut self, item: &syn::ItemUse) {
        self.add(&item.tree, Vec::new(), !matches!(item.vis, syn::Visibility::Inherited));
    }

    /// Only tests are inline modules.
    fn visit_item_mod(&mut self, _: &syn::ItemMod) {}

    fn visit_path(&mut self, path: &syn::Path) {
        if path.segments.len() > 1 {
            let parts = path.segments.iter().map(|part| part.ident.to_string()).collect();
            self.used.push(self.absolute(parts));
        }
        syn::visit::visit_path(self, path);
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let below = |path: PathBuf| if path.is_dir() { files_in(&path) } else { vec![path] };
    entries.flat_map(below).filter(|path| path.extension().is_some_and(|it| it == "rs")).collect()
}

/// The file that defines what `path` names.
fn definition(files: &BTreeMap<ModulePath, Imports>, path: &[String]) -> ModulePath {
    let depth = (1..=path.len()).take_while(|&depth| files.contains_key(&path[..depth])).count();
    let exported = files.get(&path[..depth]).and_then(|file| file.exported.get(path.get(depth)?));
    exported.map_or(path[..depth].to_vec(), |origin| definition(files, origin))
}

#[test]
fn imports_point_down_the_layers_and_no_two_files_import_each_other() {
    let mut files = BTreeMap::new();
    for file in files_in(SOURCE.as_ref()) {
        let relative = file.strip_prefix(SOURCE).unwrap().with_extension("");
        let parts = relative.iter().map(|part| part.to_str().unwrap().to_owned());
        let module: ModulePath =
            parts.filter(|part| !["mod", "lib", "main"].contains(&&**part)).collect();
        let mut imports = Imports { module: module.clone(), ..Imports::default() };
        imports.visit_file(&syn::parse_file(&std::fs::read_to_string(&file).unwrap()).unwrap());
        files.extend((!module.is_empty()).then_some((module, imports)));
    }
    let edges: BTreeSet<_> = (files.iter())
        .flat_map(|(from, file)| {
            file.used.iter().map(|path| (from.clone(), definition(&files, path)))
        })
        .filter(|(from, to)| from != to && !to.is_empty())
        .collect();
    assert!(edges.len() > files.len(), "the imports were not found");
    let layer =
        |module: &ModulePath| LAYERS.iter().position(|it| *it == module[0]).expect(&module[0]);
    let is_wrong = |(from, to): &&(ModulePath, ModulePath)| {
        layer(from) > layer(to) || edges.contains(&(to.clone(), from.clone()))
    };
    let wrong =
        edges.iter().filter(is_wrong).map(|(from, to)| from.join("/") + " -> " + &to.join("/"));
    assert_eq!(wrong.collect::<Vec<_>>(), [""; 0]);
}
