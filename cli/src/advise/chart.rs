//! The report's curves as SVG: a panel for each limit, on a logarithmic axis.

use std::fmt;

use super::report::{Point, Report, label, time};

const PANEL: f64 = 440.0;
/// The plot's place within a panel.
const LEFT: f64 = 56.0;
const TOP: f64 = 44.0;
const WIDTH: f64 = 356.0;
const HEIGHT: f64 = 220.0;
/// The least room for a label on the axis.
const LABEL: f64 = 64.0;
/// They differ in lightness too, and so can be told apart without colour.
const COLOURS: [&str; 2] = ["#0b4f8a", "#e08a1e"];

pub struct Svg<'a>(pub &'a Report);

impl Svg<'_> {
    fn panel(&self, f: &mut fmt::Formatter<'_>, name: &str, points: &[Point]) -> fmt::Result {
        let power = |point: &Point| (point.limit as f64).log2();
        let (first, last) = (power(&points[0]), power(&points[points.len() - 1]));
        let x = |point: &Point| LEFT + WIDTH * (power(point) - first) / (last - first).max(1.0);
        let y = |share: f64| TOP + HEIGHT * (1.0 - share.clamp(0.0, 1.0));

        for percent in (0..=100).step_by(25) {
            let y = y(f64::from(percent) / 100.0);
            writeln!(f, r##"<path d="M{LEFT} {y}h{WIDTH}" stroke="#ddd"/>"##)?;
            writeln!(
                f,
                r#"<text x="{}" y="{}" text-anchor="end">{percent}%</text>"#,
                LEFT - 6.0,
                y + 4.0
            )?;
        }
        let (below, mut labelled) = (TOP + HEIGHT + 18.0, f64::NEG_INFINITY);
        for point in points {
            let (x, limit) = (x(point), label(name, point.limit));
            if x - labelled >= LABEL {
                labelled = x;
                writeln!(f, r#"<text x="{x:.1}" y="{below}" text-anchor="middle">{limit}</text>"#)?;
            }
            if point.enough {
                let anchor = if x > LEFT + WIDTH / 2.0 { "end" } else { "start" };
                writeln!(
                    f,
                    r##"<path d="M{x:.1} {TOP}v{HEIGHT}" stroke="#555" stroke-dasharray="4 3"/>"##
                )?;
                writeln!(
                    f,
                    r#"<text x="{x:.1}" y="{}" text-anchor="{anchor}">{limit} is enough</text>"#,
                    TOP - 6.0
                )?;
            }
        }
        writeln!(
            f,
            r#"<text x="{}" y="{}" text-anchor="middle">{name}</text>"#,
            LEFT + WIDTH / 2.0,
            below + 20.0
        )?;

        let shares = |point: &Point| [point.hit_rate, self.0.share_of_time(point.seconds_saved)];
        for (series, colour) in COLOURS.iter().enumerate().rev() {
            let places: Vec<_> = points
                .iter()
                .map(|it| format!("{:.1},{:.1}", x(it), y(shares(it)[series])))
                .collect();
            // The first is thinner and on top, so that both show where they coincide.
            let width = 2 + 3 * series;
            writeln!(
                f,
                r#"<polyline points="{}" fill="none" stroke="{colour}" stroke-width="{width}"/>"#,
                places.join(" ")
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Svg<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (width, height) = (2.0 * PANEL, TOP + HEIGHT + 52.0);
        writeln!(
            f,
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">"#
        )?;
        writeln!(f, r#"<rect width="{width}" height="{height}" fill="white"/>"#)?;
        if self.0.curves().next().is_none() {
            writeln!(
                f,
                r#"<text x="{PANEL}" y="{}" text-anchor="middle">{}</text>"#,
                height / 2.0,
                self.0.verdict()
            )?;
        } else {
            let saved = format!("time saved, of {} with no cache", time(self.0.uncached_seconds));
            for ((text, colour), x) in
                ["hit rate", &saved].iter().zip(COLOURS).zip([LEFT, LEFT + 100.0])
            {
                writeln!(f, r#"<path d="M{x} 14h20" stroke="{colour}" stroke-width="3"/>"#)?;
                writeln!(f, r#"<text x="{}" y="18">{text}</text>"#, x + 26.0)?;
            }
        }
        for ((name, points), x) in self.0.curves().zip([0.0, PANEL]) {
            writeln!(f, r#"<g transform="translate({x})">"#)?;
            self.panel(f, name, points)?;
            writeln!(f, "</g>")?;
        }
        writeln!(f, "</svg>")
    }
}
