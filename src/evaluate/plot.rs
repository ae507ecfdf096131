//! A validation's report as an SVG picture: file size against KL divergence.

use std::ops::Range;

use plotters::coord::Shift;
use plotters::prelude::*;

use super::{Estimate, Failure, Report};
use crate::common::error::{Error, Result};
use crate::common::escape::printable;

const WIDTH: i32 = 760;
const HEIGHT: i32 = 460;
const FONT: &str = "sans-serif";
const INK: RGBColor = RGBColor(31, 95, 170);
/// A logarithmic axis has no zero, so a smaller divergence is drawn here.
const FLOOR: f64 = 1e-6;
/// A label's room in pixels. The viewer chooses the font, so these are generous.
const LETTER_WIDTH: i32 = 8;
const LINE_HEIGHT: i32 = 16;
/// The second line of a label, and a file that another beats.
const PALE_INK: RGBColor = RGBColor(110, 110, 110);
const MAX_LETTERS: usize = 44;

type Pixel = (i32, i32);
type Drawn<T> = Result<T, DrawingAreaErrorKind<std::io::Error>>;

struct Point {
    name: String,
    /// Its type and its verdict.
    remark: String,
    is_beaten: bool,
    size: f64,
    divergence: Estimate,
}

impl Point {
    /// The low end of the error bar, the value, and the high end.
    fn heights(&self) -> [f64; 3] {
        let Estimate { value, standard_error } = self.divergence;
        // One token can carry the whole mean; the bar would then reach zero and flatten all else.
        [
            (value - standard_error).max(value / 10.0),
            value,
            value + standard_error,
        ]
        .map(|height| height.max(FLOOR))
    }

    fn label(&self) -> String {
        // Names of quantized files differ at their ends, so a long one loses its start.
        let name = printable(&self.name);
        let name = match name.char_indices().nth_back(MAX_LETTERS) {
            Some((at, first)) => format!("…{}", &name[at + first.len_utf8()..]),
            None => name,
        };
        if self.divergence.value < FLOOR {
            name + " (≈ 0)"
        } else {
            name
        }
    }
}

fn span(values: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    values.clone().fold(f64::MAX, f64::min)..values.fold(f64::MIN, f64::max)
}

/// The points that are better than all smaller ones, smallest first.
fn frontier(points: &[Point]) -> Vec<(f64, f64)> {
    let unbeaten = points.iter().filter(|point| !point.is_beaten);
    let mut places = Vec::from_iter(unbeaten.map(|point| (point.size, point.heights()[1])));
    places.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
    places.dedup_by(|later, kept| later.1 >= kept.1);
    places
}

/// The pixels that a label or a point covers.
struct Patch(Range<i32>, Range<i32>);

impl Patch {
    fn meets(&self, other: &Self) -> bool {
        let meet = |a: &Range<i32>, b: &Range<i32>| a.start < b.end && b.start < a.end;
        meet(&self.0, &other.0) && meet(&self.1, &other.1)
    }

    fn lies_in(&self, frame: &Self) -> bool {
        let within = |a: &Range<i32>, b: &Range<i32>| b.start <= a.start && a.end <= b.end;
        within(&self.0, &frame.0) && within(&self.1, &frame.1)
    }
}

/// The place nearest to a point where its label covers nothing else: to the right if it can, else to the left.
fn place_label((x, y): Pixel, letters: usize, frame: &Patch, taken: &[Patch]) -> Patch {
    let width = LETTER_WIDTH * letters as i32;
    let patch = |left: i32, lines_down: i32| {
        let top = y + lines_down * LINE_HEIGHT - LINE_HEIGHT / 2;
        Patch(left..left + width, top..top + 2 * LINE_HEIGHT)
    };
    let lines = (0..HEIGHT / LINE_HEIGHT).flat_map(|distance| [-distance, distance]);
    let mut places = lines.flat_map(|line| [patch(x + 12, line), patch(x - 12 - width, line)]);
    let is_free = |place: &Patch| place.lies_in(frame) && !taken.iter().any(|other| other.meets(place));
    places.find(is_free).unwrap_or_else(|| patch(x + 12, 0))
}

fn draw_labels(canvas: &DrawingArea<SVGBackend, Shift>, frame: &Patch, labels: &[(Pixel, [String; 2])]) -> Drawn<()> {
    use plotters::style::text_anchor::{HPos, Pos, VPos};
    let mut taken = Vec::from_iter(labels.iter().map(|&((x, y), _)| Patch(x - 6..x + 6, y - 6..y + 6)));
    for (point, [label, remark]) in labels {
        // The remark's letters are smaller.
        let letters = label.chars().count().max(remark.chars().count() * 3 / 4);
        let place = place_label(*point, letters, frame, &taken);
        let (x, side) = if place.0.start > point.0 {
            (place.0.start, HPos::Left)
        } else {
            (place.0.end, HPos::Right)
        };
        let anchor = (x, place.1.start + LINE_HEIGHT / 2);
        if anchor.1 != point.1 {
            canvas.draw(&PathElement::new([*point, anchor], BLACK.mix(0.4)))?;
        }
        canvas.draw_text(
            label,
            &TextStyle::from((FONT, 16)).pos(Pos::new(side, VPos::Center)),
            anchor,
        )?;
        let style = TextStyle::from((FONT, 13))
            .color(&PALE_INK)
            .pos(Pos::new(side, VPos::Center));
        canvas.draw_text(remark, &style, (x, anchor.1 + LINE_HEIGHT))?;
        taken.push(place);
    }
    Ok(())
}

fn draw(points: &[Point], unit: &str, [title, method]: [&str; 2]) -> Drawn<String> {
    let sizes = span(points.iter().map(|point| point.size));
    let heights = span(points.iter().flat_map(Point::heights));
    let room = (0.1 * (sizes.end - sizes.start)).max(0.02 * sizes.end);
    // A little beyond whole decades, so that rounding cannot cost the outer ones their labels.
    let decade = |height: f64| 10f64.powf(height.log10().floor());
    let decades = 0.9 * decade(heights.start)..11.0 * decade(heights.end);

    let mut svg = String::new();
    let canvas = SVGBackend::with_string(&mut svg, (WIDTH as u32, HEIGHT as u32)).into_drawing_area();
    canvas.fill(&WHITE)?;
    canvas.draw_text(title, &(FONT, 21).into(), (16, 14))?;
    canvas.draw_text(method, &(FONT, 15).into_font().color(&BLACK.mix(0.65)), (16, 38))?;
    let mut chart = ChartBuilder::on(&canvas)
        .margin(16)
        .margin_top(68)
        .x_label_area_size(44)
        .y_label_area_size(72)
        .build_cartesian_2d(
            (sizes.start - room).max(0.0)..sizes.end + 2.0 * room,
            decades.log_scale(),
        )?;
    // Ticks come with the noise of their arithmetic, which an f32 is too coarse to show.
    let tick = |value: &f64| (*value as f32).to_string();
    chart
        .configure_mesh()
        .x_desc(format!("File size, {unit}"))
        .y_desc("Mean KL divergence (lower is better)")
        .x_label_formatter(&tick)
        .y_label_formatter(&tick)
        .x_max_light_lines(0)
        .bold_line_style(BLACK.mix(0.15))
        .light_line_style(BLACK.mix(0.05))
        .label_style((FONT, 16))
        .draw()?;
    chart.draw_series([PathElement::new(frontier(points), INK.mix(0.35).stroke_width(2))])?;
    chart.draw_series(points.iter().map(|point| {
        let [low, value, high] = point.heights();
        ErrorBar::new_vertical(
            point.size,
            low,
            value,
            high,
            if point.is_beaten { PALE_INK.into() } else { INK.filled() },
            7,
        )
    }))?;

    let label = |point: &Point| {
        (
            chart.backend_coord(&(point.size, point.heights()[1])),
            [point.label(), point.remark.clone()],
        )
    };
    let (across, down) = chart.plotting_area().get_pixel_range();
    draw_labels(&canvas, &Patch(across, down), &Vec::from_iter(points.iter().map(label)))?;
    canvas.present()?;
    drop((chart, canvas));
    Ok(svg)
}

impl Report {
    /// An SVG picture of each file's size against its mean KL divergence.
    pub fn plot(&self) -> Result<String> {
        if self.models.is_empty() {
            return Err(Error::Request("there is no model to plot".into()));
        }
        let is_large = self.models.iter().any(|comparison| comparison.model.bytes >= 1 << 30);
        let (unit, unit_bytes) = if is_large { ("GiB", 1 << 30) } else { ("MiB", 1 << 20) };
        let mut points = Vec::new();
        for comparison in &self.models {
            let model = &comparison.model;
            let mark = match (&comparison.beaten_by, &comparison.tied_with) {
                (Some(_), _) => "; beaten",
                (None, Some(_)) => "; tied",
                (None, None) => "",
            };
            let is_mismatched = comparison
                .failures
                .iter()
                .any(|failure| matches!(failure, Failure::TokenIds { .. }));
            points.push(Point {
                name: self.public_name(&model.path),
                remark: format!("{}: {}{mark}", model.type_label(), comparison.verdict),
                is_beaten: comparison.beaten_by.is_some() || is_mismatched,
                size: model.bytes as f64 / f64::from(unit_bytes),
                divergence: comparison.kld_mean,
            });
        }
        let title = format!("Distance from {}", printable(&self.public_name(&self.base.path)));
        draw(&points, unit, [&title, &printable(&self.caption("bars are"))])
            .map_err(|error| Error::Request(format!("cannot draw the plot: {error}")))
    }
}

#[cfg(test)]
#[test]
fn the_frontier_leaves_out_files_that_a_smaller_one_beats() {
    let points = [(3.0, 0.1), (1.0, 0.5), (2.0, 0.6), (1.0, 0.4), (4.0, 0.1)].map(|(size, value)| Point {
        name: String::new(),
        remark: String::new(),
        is_beaten: false,
        size,
        divergence: Estimate {
            value,
            standard_error: 0.0,
        },
    });
    assert_eq!(frontier(&points), [(1.0, 0.4), (3.0, 0.1)]);
}
