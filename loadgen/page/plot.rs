//! Draws lines on a pair of axes, as SVG.

use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, ValueFormatter};
use plotters::coord::types::RangedCoordf64;
use plotters::element::DashedPathElement;
use plotters::prelude::*;

const WIDTH: u32 = 620;
const PLOT_HEIGHT: u32 = 320;
const LEGEND_ROW_HEIGHT: i32 = 20;
const LEGEND_COLUMNS: usize = 3;
const LEGEND_CHARACTERS_MAX: usize = 28;
const FONT: &str = "sans-serif";
const INK: RGBColor = RGBColor(0x33, 0x33, 0x33);
const GRID: RGBColor = RGBColor(0xe5, 0xe5, 0xe5);
/// No axis reaches beyond these, whatever a file holds.
const VALUES: Range<f64> = 1e-3..1e15;

/// They stay apart for colour-blind readers.
pub const COLOURS: [RGBColor; 8] = [
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0x77, 0x77, 0x77),
    RGBColor(0x00, 0x00, 0x00),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// From zero.
    Linear,
    Logarithmic,
    /// Logarithmic, with ticks only at the powers of ten.
    Decades,
}

#[derive(Clone, Copy)]
pub struct Axis {
    pub scale: Scale,
    pub label: fn(f64) -> String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stroke {
    Solid,
    Dashed,
    Dotted,
}

impl Stroke {
    /// The lengths of a dash and of a gap.
    fn dashes(self) -> Option<(u32, u32)> {
        match self {
            Self::Solid => None,
            Self::Dashed => Some((7, 4)),
            Self::Dotted => Some((2, 3)),
        }
    }
}

pub struct Line {
    pub name: String,
    pub colour: RGBColor,
    pub stroke: Stroke,
    pub points: Vec<(f64, f64)>,
}

/// A straight line across the chart, with a word beside it.
pub enum Rule {
    AtX(f64, &'static str, RGBColor),
    AtY(f64, &'static str),
}

pub struct Chart {
    pub title: String,
    pub x: Axis,
    pub y: Axis,
    pub lines: Vec<Line>,
    pub rules: Vec<Rule>,
}

/// An axis that has been fitted to its values.
struct Fitted {
    axis: Axis,
    range: Range<f64>,
}

impl Fitted {
    fn new(axis: Axis, values: impl Iterator<Item = f64> + Clone) -> Self {
        let values = values.map(|value| value.clamp(VALUES.start, VALUES.end));
        let (least, most) = (values.clone().fold(VALUES.end, f64::min), values.fold(VALUES.start, f64::max));
        let range = match axis.scale {
            Scale::Linear => 0.0..most * 1.1,
            Scale::Logarithmic => least.min(most / 4.0) / 1.3..most * 1.3,
            Scale::Decades => least..most.max(least * 10.0) * 1.3,
        };
        Self { axis, range }
    }

    fn clamp(&self, value: f64) -> f64 {
        value.clamp(self.range.start, self.range.end)
    }
}

impl Ranged for Fitted {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, pixels: (i32, i32)) -> i32 {
        let place = |value: f64| if self.axis.scale == Scale::Linear { value } else { value.ln() };
        RangedCoordf64::from(place(self.range.start)..place(self.range.end)).map(&place(self.clamp(*value)), pixels)
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.weight().allow_light_points() {
            return Vec::new();
        }
        let multiples: &[f64] = match (self.axis.scale, (self.range.end / self.range.start).log10()) {
            (Scale::Linear, _) => return RangedCoordf64::from(self.range()).key_points(8),
            (Scale::Logarithmic, ..2.5) => &[1.0, 2.0, 5.0],
            (Scale::Logarithmic, ..4.0) => &[1.0, 3.0],
            _ => &[1.0],
        };
        let ticks = (-3..=15).flat_map(|power| multiples.iter().map(move |multiple| multiple * 10_f64.powi(power)));
        ticks.filter(|tick| self.range.contains(tick)).collect()
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}

impl ValueFormatter<f64> for Fitted {
    fn format_ext(&self, value: &f64) -> String {
        (self.axis.label)(*value)
    }
}

type Area<'a> = DrawingArea<SVGBackend<'a>, plotters::coord::Shift>;

impl Chart {
    /// The library escapes all text.
    pub fn svg(&self) -> anyhow::Result<String> {
        let mut svg = String::new();
        let legend_height = self.lines.len().div_ceil(LEGEND_COLUMNS) as u32 * LEGEND_ROW_HEIGHT as u32 + 8;
        {
            let area = SVGBackend::with_string(&mut svg, (WIDTH, PLOT_HEIGHT + legend_height)).into_drawing_area();
            area.fill(&WHITE)?;
            area.draw_text(&self.title, &(FONT, 19, FontStyle::Bold).into_font().color(&INK), (8, 8))?;
            let (plot, legend) = area.split_vertically(PLOT_HEIGHT);
            self.draw_plot(&plot)?;
            self.draw_legend(&legend)?;
            area.present()?;
        }
        Ok(svg)
    }

    fn draw_plot(&self, area: &Area<'_>) -> anyhow::Result<()> {
        let points = self.lines.iter().flat_map(|line| &line.points);
        let levels = self.rules.iter().filter_map(|rule| if let Rule::AtY(y, _) = rule { Some(*y) } else { None });
        let x = Fitted::new(self.x, points.clone().map(|point| point.0));
        let y = Fitted::new(self.y, points.map(|point| point.1).chain(levels));
        let (across, up) = (x.range(), y.range());
        let mut chart = ChartBuilder::on(area)
            .margin_top(40)
            .margin_right(24)
            .x_label_area_size(30)
            .y_label_area_size(72)
            .build_cartesian_2d(x, y)?;
        let text = (FONT, 15).into_font().color(&INK);
        chart.configure_mesh().bold_line_style(GRID).axis_style(INK.mix(0.4)).label_style(text).draw()?;

        for rule in &self.rules {
            let (ends, word, colour, offset) = match *rule {
                Rule::AtX(x, word, colour) => ([(x, up.end), (x, up.start)], word, colour, (5, 2)),
                Rule::AtY(y, word) => ([(across.start, y), (across.end, y)], word, INK, (5, -14)),
            };
            chart.draw_series(LineSeries::new(ends, colour.mix(0.6)))?;
            let word = Text::new(word, offset, (FONT, 14).into_font().color(&colour));
            chart.draw_series([EmptyElement::at(ends[0]) + word])?;
        }
        for Line { colour, stroke, points, .. } in &self.lines {
            let (style, path) = (colour.stroke_width(2), points.iter().copied());
            match stroke.dashes() {
                None => chart.draw_series(LineSeries::new(path, style))?,
                Some((dash, gap)) => chart.draw_series(DashedLineSeries::new(path, dash, gap, style))?,
            };
            // Points that are few show where the measurements are, and a lone one would not show at all.
            let few = points.iter().filter(|_| points.len() <= 20);
            chart.draw_series(
                few.map(|&point| Circle::new(point, if *stroke == Stroke::Solid { 3 } else { 2 }, colour.filled())),
            )?;
        }
        Ok(())
    }

    fn draw_legend(&self, area: &Area<'_>) -> anyhow::Result<()> {
        for (index, line) in self.lines.iter().enumerate() {
            let x = 12 + (index % LEGEND_COLUMNS * (WIDTH as usize - 12) / LEGEND_COLUMNS) as i32;
            let y = 10 + (index / LEGEND_COLUMNS) as i32 * LEGEND_ROW_HEIGHT;
            let (dash, gap) = line.stroke.dashes().unwrap_or((18, 1));
            area.draw(&DashedPathElement::new([(x, y), (x + 18, y)], dash, gap, line.colour.stroke_width(2)))?;
            area.draw_text(&shortened(&line.name), &(FONT, 14).into_font().color(&INK), (x + 24, y - 5))?;
        }
        Ok(())
    }
}

/// Keeps the end, which says which of a result's lines this is.
fn shortened(name: &str) -> String {
    let characters = Vec::from_iter(name.chars());
    if characters.len() <= LEGEND_CHARACTERS_MAX {
        return name.into();
    }
    let half = LEGEND_CHARACTERS_MAX / 2;
    characters[..half - 1].iter().chain(&['…']).chain(&characters[characters.len() - half..]).collect()
}
