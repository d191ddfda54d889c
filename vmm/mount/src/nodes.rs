//! The files that the guest knows, as a tree of names. Each has an id, called a node in FUSE.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;

use rustix::io::Errno;
use spacelet_protocol::mount::ROOT_NODE;

use crate::root::{Identity, Name};

pub(crate) type NodeId = u64;

/// Bounds the server's memory. The guest is asked to forget nodes well before this.
pub(crate) const MAX_NODES: usize = 300_000;
const MAX_PATH_BYTES: usize = 4095;

#[derive(Debug)]
pub(crate) struct Node {
    /// Its parent and its name there. `None` for the root, and for a file that has lost its name.
    pub(crate) place: Option<(NodeId, Name)>,
    /// `None` for a folder that this server has not opened yet.
    pub(crate) identity: Option<Identity>,
    /// How many times the guest was given this node, less those that it has forgotten.
    pub(crate) lookups: u64,
    pub(crate) watch: Watch,
    /// How many names the guest has looked up in this folder. `None` once it has been listed.
    pub(crate) misses: Option<u64>,
    children: HashMap<Name, NodeId>,
}

/// Whether inotify reports the changes in a folder.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Watch {
    NotTried,
    Active(i32),
    Unavailable,
}

#[derive(Debug)]
pub(crate) struct Nodes {
    nodes: HashMap<NodeId, Node>,
    next_id: NodeId,
}

impl Node {
    pub(crate) fn new(identity: Option<Identity>, lookups: u64) -> Self {
        Self {
            place: None,
            identity,
            lookups,
            watch: Watch::NotTried,
            misses: Some(0),
            children: HashMap::new(),
        }
    }

    pub(crate) fn is_watched(&self) -> bool {
        matches!(self.watch, Watch::Active(_))
    }
}

impl Nodes {
    pub(crate) fn new(first_id: NodeId) -> Self {
        Self {
            nodes: HashMap::from([(ROOT_NODE, Node::new(None, 1))]),
            next_id: first_id,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.nodes.len()
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (NodeId, &Node)> {
        self.nodes.iter().map(|(&id, node)| (id, node))
    }

    /// `ESTALE` makes the guest's kernel look the path up again.
    pub(crate) fn get(&self, id: NodeId) -> io::Result<&Node> {
        Ok(self.nodes.get(&id).ok_or(Errno::STALE)?)
    }

    pub(crate) fn get_mut(&mut self, id: NodeId) -> io::Result<&mut Node> {
        Ok(self.nodes.get_mut(&id).ok_or(Errno::STALE)?)
    }

    pub(crate) fn child(&self, parent: NodeId, name: &Name) -> Option<NodeId> {
        self.nodes.get(&parent)?.children.get(name).copied()
    }

    pub(crate) fn place(&self, id: NodeId) -> io::Result<(NodeId, Name)> {
        Ok(self.get(id)?.place.clone().ok_or(Errno::STALE)?)
    }

    /// The path from the root. Its limit also ends the walk if the parents form a circle.
    pub(crate) fn path(&self, mut id: NodeId) -> io::Result<PathBuf> {
        let mut names = Vec::new();
        let mut length = 1;
        while id != ROOT_NODE {
            let (parent, name) = self.get(id)?.place.as_ref().ok_or(Errno::STALE)?;
            length += name.as_bytes().len() + 1;
            if length > MAX_PATH_BYTES {
                return Err(Errno::NAMETOOLONG.into());
            }
            names.push(name.as_path());
            id = *parent;
        }
        names.push(".".as_ref());
        Ok(names.into_iter().rev().collect())
    }

    /// Adds a node with no name, which the guest has not been given yet.
    pub(crate) fn add(&mut self, identity: Identity) -> io::Result<NodeId> {
        let id = self.next_id;
        self.next_id = id.wrapping_add(1);
        self.insert(id, Node::new(Some(identity), 0)).map(|()| id)
    }

    pub(crate) fn insert(&mut self, id: NodeId, node: Node) -> io::Result<()> {
        if self.nodes.len() >= MAX_NODES {
            return Err(Errno::NFILE.into());
        }
        if id == 0 || self.nodes.contains_key(&id) {
            return Err(Errno::INVAL.into());
        }
        self.nodes.insert(id, node);
        Ok(())
    }

    /// Moves a node. One that has that place already loses it.
    pub(crate) fn set_place(&mut self, id: NodeId, parent: NodeId, name: Name) {
        if id == ROOT_NODE || !self.nodes.contains_key(&id) || !self.nodes.contains_key(&parent) {
            return;
        }
        self.clear_place(id);
        if let Some(previous) = self.child(parent, &name) {
            self.clear_place(previous);
        }
        self.nodes.entry(parent).and_modify(|parent| {
            parent.children.insert(name.clone(), id);
        });
        self.nodes
            .entry(id)
            .and_modify(|node| node.place = Some((parent, name)));
    }

    /// Returns the parent that the node had.
    pub(crate) fn clear_place(&mut self, id: NodeId) -> Option<NodeId> {
        let (parent, name) = self.nodes.get_mut(&id)?.place.take()?;
        self.nodes.get_mut(&parent)?.children.remove(&name);
        Some(parent)
    }

    /// Removes the nodes that the guest no longer needs, and returns their watches.
    pub(crate) fn forget(&mut self, id: NodeId, lookups: u64) -> Vec<Watch> {
        if let Some(node) = self.nodes.get_mut(&id) {
            node.lookups = node.lookups.saturating_sub(lookups);
        }
        let mut watches = Vec::new();
        let mut next = Some(id);
        while let Some(id) = next.filter(|&id| self.is_unused(id)) {
            next = self.clear_place(id);
            watches.extend(self.nodes.remove(&id).map(|node| node.watch));
        }
        watches
    }

    fn is_unused(&self, id: NodeId) -> bool {
        let is_unused = |node: &Node| node.lookups == 0 && node.children.is_empty();
        id != ROOT_NODE && self.nodes.get(&id).is_some_and(is_unused)
    }
}
