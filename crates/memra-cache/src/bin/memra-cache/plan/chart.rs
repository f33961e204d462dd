//! A plan as an SVG line chart: hit ratio against memory, which is on a log scale.

use super::Plan;
use crate::{Policy, percent, size};

const WIDTH: f64 = 760.0;
const HEIGHT: f64 = 420.0;
const LEFT: f64 = 64.0;
const RIGHT: f64 = WIDTH - 40.0;
const TOP: f64 = 72.0;
const BOTTOM: f64 = HEIGHT - 58.0;
const LABEL_WIDTH: f64 = 64.0;

pub(super) fn draw(plan: &Plan<'_>) -> String {
    let mut rows: Vec<_> = plan.rows.iter().collect();
    rows.sort();
    let (marks, curves) = (marks(plan), curves(plan));
    let log = |pages: usize| (pages.max(1) as f64).log2();
    let sizes = || rows.iter().map(|row| row.0).chain(marks.iter().map(|mark| mark.pages));
    let (least, most) = (log(sizes().min().unwrap_or(0)), log(sizes().max().unwrap_or(0)));
    let x = |pages| {
        LEFT + (RIGHT - LEFT)
            * if most > least { (log(pages) - least) / (most - least) } else { 0.5 }
    };
    let highest = percent(
        curves.iter().flat_map(|curve| &curve.hits).map(|&(_, hits)| hits).max().unwrap_or(0),
        plan.prompt_tokens,
    );
    let step = [1.0, 2.0, 5.0, 10.0].into_iter().find(|step| highest <= step * 6.0).unwrap_or(20.0);
    let steps = (highest / step).ceil().max(1.0);
    let y = |share: f64| BOTTOM - (BOTTOM - TOP) * share / (steps * step);

    let source = plan.options.source.name();
    let title =
        format!("Prompt tokens hit: {}", escaped(source.rsplit('/').next().unwrap_or_default()));
    let mut svg = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}" font-family="sans-serif" font-size="13" fill="#333">"##
        ),
        format!(r#"<title>{title}</title><rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>"#),
        format!(r#"<text x="{LEFT}" y="28" font-size="16" font-weight="bold">{title}</text>"#),
    ];
    for share in (0..=steps as u32).map(|line| f64::from(line) * step) {
        svg.push(format!(r##"<path d="M{LEFT} {:.1}H{RIGHT}" stroke="#ddd"/>"##, y(share)));
        svg.push(text(LEFT - 8.0, y(share) + 4.0, "end", &format!("{share}%")));
    }
    let mut free_from = 0.0;
    for &&(pages, _) in &rows {
        if x(pages) >= free_from {
            free_from = x(pages) + LABEL_WIDTH;
            let label = plan.bytes(pages).map_or(size::count(pages as u64), size::bytes);
            svg.push(text(x(pages), BOTTOM + 20.0, "middle", &label));
        }
    }
    let unit = plan
        .stored
        .map_or(format!("{}-token pages", plan.options.page_tokens), |_| "memory".to_owned());
    let counted = plan.targets.as_ref().map(|targets| targets.stored).or(plan.stored);
    let packing = counted.filter(|stored| stored.ratio > 1.0).map_or(String::new(), |stored| {
        let scope = if plan.options.packing.is_some() { "" } else { " for the marks" };
        format!("; packed {} times{scope}", stored.ratio)
    });
    svg.push(text(
        (LEFT + RIGHT) / 2.0,
        HEIGHT - 14.0,
        "middle",
        &format!("Cache size, {unit} (log scale){packing}"),
    ));

    for (row, mark) in marks.iter().rev().enumerate() {
        let (x, height) = (x(mark.pages), BOTTOM - 8.0 - 18.0 * row as f64);
        svg.push(format!(
            r##"<path d="M{x:.1} {TOP}V{:.1}" stroke="#333" stroke-dasharray="2 3"/>"##,
            height + 4.0
        ));
        let (beside, anchor) = if x > WIDTH / 2.0 { (x - 5.0, "end") } else { (x + 5.0, "start") };
        svg.push(text(beside, height, anchor, &mark.label));
    }

    for (column, Curve { name, color, dashes, hits }) in curves.iter().enumerate() {
        let line = |path: &str| {
            format!(
                r#"<path d="M{path}" fill="none" stroke="{color}" stroke-width="2" stroke-dasharray="{dashes}"/>"#
            )
        };
        let points: Vec<_> = hits
            .iter()
            .map(|&(pages, hits)| (x(pages), y(percent(hits, plan.prompt_tokens))))
            .collect();
        svg.push(line(&points.iter().map(|(x, y)| format!("{x:.1} {y:.1} ")).collect::<String>()));
        svg.extend(
            points
                .iter()
                .map(|(x, y)| format!(r#"<circle cx="{x:.1}" cy="{y:.1}" r="3" fill="{color}"/>"#)),
        );
        let legend = LEFT + 120.0 * column as f64;
        svg.extend([line(&format!("{legend} 50h26")), text(legend + 32.0, 54.0, "start", name)]);
    }
    svg.join("\n") + "\n</svg>\n"
}

/// A line of hit tokens by capacity in pages.
struct Curve {
    name: String,
    color: &'static str,
    dashes: &'static str,
    hits: Vec<(usize, u64)>,
}

/// A size that reaches a target, placed where the rows would have that many bytes.
struct Mark {
    pages: usize,
    label: String,
}

fn curves(plan: &Plan<'_>) -> Vec<Curve> {
    let curve = |(column, &policy): (usize, &Policy)| {
        let (color, dashes) = style(policy);
        let hits = plan.rows.iter().map(|(pages, hits)| (*pages, hits[column])).collect();
        Curve { name: policy.name(), color, dashes, hits }
    };
    let mut curves: Vec<_> = plan.options.policy.iter().enumerate().map(curve).collect();
    if let Some(targets) = plan.targets.as_ref().filter(|_| !plan.packed_hits.is_empty()) {
        curves.push(Curve {
            name: format!("{}, packed", targets.policy.name()),
            color: style(targets.policy).0,
            dashes: "2 4",
            hits: plan.packed_hits.clone(),
        });
    }
    curves.iter_mut().for_each(|curve| curve.hits.sort_unstable());
    curves
}

fn marks(plan: &Plan<'_>) -> Vec<Mark> {
    let Some((targets, page_bytes)) = plan.targets.as_ref().zip(plan.bytes(1)) else {
        return Vec::new();
    };
    let mut marks = Vec::new();
    for target in &targets.sizes {
        let disk = target.disk_bytes.filter(|&bytes| bytes > 0).map(|bytes| (bytes, "disk"));
        for (bytes, tier) in [(target.host_bytes, "host memory")].into_iter().chain(disk) {
            let label = format!(
                "{}% of possible hits: {} of {tier}",
                target.percent,
                size::at_least(bytes)
            );
            marks.push(Mark { pages: (bytes / page_bytes) as usize, label });
        }
    }
    marks
}

fn style(policy: Policy) -> (&'static str, &'static str) {
    match policy {
        Policy::Lru => ("#d55e00", "none"),
        Policy::Segmented => ("#009e73", "none"),
        Policy::Adaptive => ("#0072b2", "none"),
        Policy::Optimal => ("#777", "5 4"),
    }
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{words}</text>"#)
}

/// XML has no way to write most control characters.
fn escaped(text: &str) -> String {
    let printable =
        text.replace(|c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'), "\u{fffd}");
    printable.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}
