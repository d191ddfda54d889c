//! The distributions as an SVG picture: a row for each quantity, and a tick for each percentile.

use std::error::Error;

use indexmap::IndexMap;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{Report, case_name, group_by, heading, rounded};
use crate::error::{During, Result};
use crate::jobs::EVERYDAY_PREFIX;
use crate::samples::{FIRST_REPLY, Series, System, TEARDOWN};

const WIDTH: u32 = 1000;
const LABEL_WIDTH: u32 = 430;
const LEGEND_HEIGHT: u32 = 36;
const ROW_HEIGHT: u32 = 26;
/// The height of a panel's heading and axis.
const FRAME_HEIGHT: u32 = 84;
const FONT: &str = "sans-serif";
/// The axis is logarithmic, so smaller values are drawn as this one.
const SMALLEST: f64 = 0.001;

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type DrawResult = Result<(), Box<dyn Error + Send + Sync>>;
type Rows<'a> = IndexMap<String, Vec<&'a Series>>;

impl Report {
    /// The plot, as SVG text.
    pub fn svg(&self) -> Result<String, crate::Error> {
        let mut svg = String::new();
        let drawn = self.draw(&mut svg).map_err(std::io::Error::other);
        drawn.map(|()| svg).during("draw the plot")
    }

    fn draw(&self, svg: &mut String) -> DrawResult {
        let shown = self.series.iter().filter(|series| {
            let label = &series.label;
            !label.phase
                && !label.case.starts_with(EVERYDAY_PREFIX)
                && ![FIRST_REPLY, TEARDOWN].contains(&&*label.measure)
        });
        let panels = group_by(shown, |label| {
            (heading(label.clock, label.guest), &label.unit)
        });
        let panels = Vec::from_iter(panels.into_iter().map(|(title, series)| {
            let rows = group_by(series, |label| {
                format!("{}: {}", case_name(label), label.measure)
            });
            (FRAME_HEIGHT + ROW_HEIGHT * rows.len() as u32, title, rows)
        }));
        let height = LEGEND_HEIGHT + panels.iter().map(|(height, ..)| height).sum::<u32>();
        let whole = SVGBackend::with_string(svg, (WIDTH, height)).into_drawing_area();
        whole.fill(&WHITE)?;
        let (legend, mut rest) = whole.split_vertically(LEGEND_HEIGHT);
        self.draw_legend(&legend)?;
        for (height, (title, unit), rows) in panels {
            let panel;
            (panel, rest) = rest.split_vertically(height);
            draw_panel(&panel, &title, unit, &rows)?;
        }
        Ok(whole.present()?)
    }

    fn draw_legend(&self, area: &Area) -> DrawResult {
        let mut left = 20;
        for (system, _) in group_by(&self.series, |label| label.system) {
            area.draw(&Circle::new((left, 18), 4, system_color(system).filled()))?;
            area.draw_text(
                &format!("{system:?}"),
                &text_style(HPos::Left),
                (left + 10, 18),
            )?;
            left += 110;
        }
        let key = "A dot is the median, and a tick every fourth percentile from least to most.";
        Ok(area.draw_text(key, &text_style(HPos::Left), (left, 18))?)
    }
}

fn draw_panel(area: &Area, title: &str, unit: &str, rows: &Rows) -> DrawResult {
    let values = || {
        rows.values()
            .flatten()
            .flat_map(|series| series.values.iter().copied())
    };
    let least = values().fold(f64::MAX, f64::min).max(SMALLEST);
    let most = values().fold(SMALLEST, f64::max);
    // Whole decades, with room on the right for a figure.
    let decade = |exponent: f64| 10f64.powf(exponent);
    let span = decade((least / 1.1).log10().floor())..decade((most * 1.5).log10().ceil());
    let mut chart = ChartBuilder::on(area)
        .margin_top(34)
        .margin_left(LABEL_WIDTH)
        .margin_right(30)
        .x_label_area_size(44)
        .build_cartesian_2d(span.clone().log_scale(), rows.len() as f64..0.0)?;
    area.draw_text(title, &(FONT, 18).into_font().into(), (16, 10))?;
    chart
        .configure_mesh()
        .disable_y_mesh()
        .light_line_style(BLACK.mix(0.05))
        .x_label_formatter(&|value| ((value * 1e3).round() / 1e3).to_string())
        .x_labels(8)
        .label_style((FONT, 14))
        .x_desc(unit)
        .draw()?;
    let plot = chart.plotting_area();
    for (index, (name, row_series)) in rows.iter().enumerate() {
        let middle = index as f64 + 0.5;
        let name = Text::new(name.replace('`', ""), (-10, 0), text_style(HPos::Right));
        plot.draw(&(EmptyElement::at((span.start, middle)) + name))?;
        let edge = [span.start, span.end].map(|x| (x, index as f64));
        plot.draw(&PathElement::new(edge, BLACK.mix(0.1)))?;
        for series in row_series {
            let color = system_color(series.label.system);
            let y = middle + offset(series.label.system, row_series.len());
            let at = |percent| EmptyElement::at((series.percentile(percent).max(SMALLEST), y));
            let mut ticks = Vec::from_iter((0..=100).step_by(4));
            ticks.dedup_by_key(|percent| series.percentile(*percent));
            for percent in ticks {
                plot.draw(&(at(percent) + PathElement::new([(0, -4), (0, 4)], color.mix(0.5))))?;
            }
            plot.draw(&(at(50) + Circle::new((0, 0), 3, color.filled())))?;
            let median = Text::new(
                rounded(series.percentile(50)),
                (8, 0),
                text_style(HPos::Left).color(&color),
            );
            plot.draw(&(at(100) + median))?;
        }
    }
    Ok(())
}

/// Keeps two systems apart in one row.
fn offset(system: System, systems: usize) -> f64 {
    match (system, systems) {
        (_, 1) => 0.0,
        (System::Spacelet, _) => -0.22,
        (System::Firecracker, _) => 0.22,
    }
}

fn system_color(system: System) -> RGBColor {
    match system {
        System::Spacelet => RGBColor(0, 100, 180),
        System::Firecracker => RGBColor(205, 90, 0),
    }
}

fn text_style(side: HPos) -> TextStyle<'static> {
    TextStyle::from((FONT, 14).into_font()).pos(Pos::new(side, VPos::Center))
}
