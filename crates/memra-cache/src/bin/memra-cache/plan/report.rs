//! A plan as a table, or as JSON lines.

use std::io::Write;

use anyhow::Result;
use serde_json::{Value, json};

use super::Plan;
use super::targets::{Target, Targets};
use crate::{Policy, percent, size};

impl Plan<'_> {
    /// One line for each size and policy. Each has the targets, so that no line is of another kind.
    pub(super) fn write_json(&self, out: &mut impl Write) -> Result<()> {
        let targets = self.targets.as_ref().map(targets_json);
        for (column, policy) in self.options.policy.iter().enumerate() {
            for (pages, hits) in &self.rows {
                let point = json!({
                    "policy": policy.name(),
                    "pages": pages,
                    "prompt_tokens": self.prompt_tokens,
                    "hit_tokens": hits[column],
                    "bytes_per_token": self.model.token_bytes,
                    "state_bytes": self.model.state_bytes(),
                    "packing": self.stored.map_or(1.0, |stored| stored.ratio),
                    "targets": targets,
                });
                writeln!(out, "{point}")?;
            }
        }
        Ok(())
    }

    pub(super) fn write_table(&self, out: &mut impl Write) -> Result<()> {
        let (tokens, source, page_tokens) =
            (size::count(self.prompt_tokens), self.options.source.name(), self.options.page_tokens);
        writeln!(
            out,
            "Share of {tokens} prompt tokens hit, from {source}, in {page_tokens}-token pages\n"
        )?;
        let header =
            ["pages".to_owned()].into_iter().chain(self.stored.map(|_| "memory".to_owned()));
        let mut lines = vec![
            header
                .chain(self.options.policy.iter().map(|policy| policy.name()))
                .collect::<Vec<_>>(),
        ];
        for (pages, hits) in &self.rows {
            let memory = self.bytes(*pages).map(size::bytes);
            let shares =
                hits.iter().map(|&hit| format!("{:.2}%", percent(hit, self.prompt_tokens)));
            lines.push(
                [size::count(*pages as u64)].into_iter().chain(memory).chain(shares).collect(),
            );
        }
        for cells in lines {
            writeln!(
                out,
                "{}",
                cells.iter().map(|cell| format!("{cell:>12}")).collect::<String>()
            )?;
        }
        if self.model.state_bytes() > 0 && self.options.policy.contains(&Policy::Optimal) {
            writeln!(
                out,
                "\n`optimal` is a loose bound here: it has a free checkpoint at every page."
            )?;
        }
        Ok(out.flush()?)
    }

    /// What follows the table: the targets, and what was taken to be packed.
    pub(super) fn write_conclusion(&self, out: &mut impl Write) -> Result<()> {
        match (&self.targets, self.stored) {
            (Some(targets), _) => self.write_targets(targets, out)?,
            (None, Some(stored)) => writeln!(out, "\n{}", stored.describe(&self.model))?,
            (None, None) => {}
        }
        Ok(())
    }

    fn write_targets(&self, targets: &Targets, out: &mut impl Write) -> Result<()> {
        let Targets { policy, stored, possible, sizes } = targets;
        let share = percent(*possible, self.prompt_tokens);
        writeln!(out, "\nA cache that never evicts hits {share:.2}%.")?;
        for target in sizes {
            let (percent, host, policy) =
                (target.percent, size::at_least(target.host_bytes), policy.name());
            let front = size::at_least(target.front_bytes);
            let other_way = match target.disk_bytes {
                Some(0) => String::new(),
                Some(disk) => format!(", or {} of disk behind {front}", size::at_least(disk)),
                None => format!("; behind {front}, no disk is enough"),
            };
            writeln!(
                out,
                "{percent}% of those hits take {host} of host memory ({policy}){other_way}."
            )?;
        }
        if sizes.iter().any(|target| target.disk_bytes > Some(0)) {
            writeln!(out, "Assuming that the disk keeps up, and loads one request at a time.")?;
        }
        writeln!(out, "{}", stored.describe(&self.model))?;
        if self.stored.is_some_and(|rows| !rows.has_sizes_of(*stored)) {
            writeln!(out, "The table does not count packing unless that flag is given.")?;
        }
        Ok(())
    }
}

fn targets_json(Targets { policy, stored, possible, sizes }: &Targets) -> Value {
    let size = |target: &Target| {
        json!({
            "percent": target.percent,
            "host_bytes": target.host_bytes,
            "disk_bytes": target.disk_bytes,
            "host_bytes_with_disk": target.front_bytes,
        })
    };
    json!({
        "policy": policy.name(),
        "packing": stored.ratio,
        "stored_page_bytes": stored.page_bytes,
        "stored_state_bytes": stored.checkpoint_bytes,
        "possible_hit_tokens": possible,
        "sizes": sizes.iter().map(size).collect::<Value>(),
    })
}
