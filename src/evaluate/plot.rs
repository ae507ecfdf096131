//! Renders a validation report as an SVG scatter plot of file size against mean KL divergence.
//!
//! Each model is a point with an error bar and a label of two lines. The divergence axis is logarithmic, and a line
//! joins the points on the Pareto frontier. The entry point is [`Report::plot`].

use std::ops::Range;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{Comparison, Estimate, Failure, Report};
use crate::common::error::{Error, Result};
use crate::common::escape::printable;

/// The width of the picture in pixels.
const WIDTH: i32 = 760;
/// The height of the picture in pixels.
const HEIGHT: i32 = 460;
const FONT: &str = "sans-serif";
/// The blue of the points and of the frontier.
const POINT_COLOR: RGBColor = RGBColor(31, 95, 170);
/// The grey of the second line of a label, and of a point that is not worth publishing.
const MUTED_COLOR: RGBColor = RGBColor(110, 110, 110);
/// A logarithmic axis has no zero, so a smaller divergence is drawn at this value.
const MIN_DIVERGENCE: f64 = 1e-6;

/// The pixels that are reserved for each character of a label. The viewer chooses the font, so this is generous.
const CHAR_WIDTH: i32 = 8;
/// The pixels that are reserved for each line of a label.
const LINE_HEIGHT: i32 = 16;
/// The most characters of a model's name that a label shows.
const MAX_NAME_CHARS: usize = 44;
/// The horizontal distance in pixels between a point and its label.
const LABEL_GAP: i32 = 12;
/// Labels stay this many pixels away from the centre of every point.
const POINT_RADIUS: i32 = 6;

/// A position in the picture, as x and y from the top left corner.
type Pixel = (i32, i32);
type DrawResult<T> = Result<T, DrawingAreaErrorKind<std::io::Error>>;

/// One model in the plot.
struct Point {
    /// The model's name, which is the first line of its label.
    name: String,
    /// The model's file type and its verdict, which are the second line of its label.
    subtitle: String,
    /// Whether the model is not worth publishing, because another one dominates it or its token ids are wrong. Such a
    /// point is drawn in grey, and is not on the frontier.
    is_muted: bool,
    /// The file size, in the unit of the horizontal axis.
    size: f64,
    /// The mean KL divergence from the base model.
    divergence: Estimate,
}

/// The divergences at which a point and the two ends of its error bar are drawn.
struct BarValues {
    low: f64,
    mean: f64,
    high: f64,
}

impl Point {
    /// Returns the point's error bar of one standard error, clamped so that it can be drawn on a logarithmic axis.
    fn bar(&self) -> BarValues {
        let Estimate { value, standard_error } = self.divergence;
        // One token can account for the whole mean. The bar would then reach zero, and squeeze all other points
        // together.
        let low = (value - standard_error).max(value / 10.0);
        BarValues {
            low: low.max(MIN_DIVERGENCE),
            mean: value.max(MIN_DIVERGENCE),
            high: (value + standard_error).max(MIN_DIVERGENCE),
        }
    }

    /// Returns the point's position in the units of the axes, as its size and its divergence.
    fn coordinates(&self) -> (f64, f64) {
        (self.size, self.bar().mean)
    }

    /// Returns the first line of the point's label.
    fn title(&self) -> String {
        // The names of quantized files differ at their ends, so a long name loses its start.
        let mut title = printable(&self.name);
        if let Some((index, last_dropped)) = title.char_indices().nth_back(MAX_NAME_CHARS) {
            title = format!("…{}", &title[index + last_dropped.len_utf8()..]);
        }
        if self.divergence.value < MIN_DIVERGENCE {
            title += " (≈ 0)";
        }
        title
    }
}

/// Returns the coordinates of the Pareto frontier, in order of size. It consists of the points that have a lower
/// divergence than all smaller ones.
fn pareto_frontier(points: &[Point]) -> Vec<(f64, f64)> {
    let mut candidates: Vec<(f64, f64)> = points
        .iter()
        .filter(|point| !point.is_muted)
        .map(Point::coordinates)
        .collect();
    candidates.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));

    let mut frontier: Vec<(f64, f64)> = Vec::new();
    for (size, divergence) in candidates {
        let is_dominated = frontier.last().is_some_and(|&(_, lowest)| divergence >= lowest);
        if !is_dominated {
            frontier.push((size, divergence));
        }
    }
    frontier
}

/// A rectangle of pixels, such as the area that a label or a point covers.
struct Rect {
    x: Range<i32>,
    y: Range<i32>,
}

impl Rect {
    fn overlaps(&self, other: &Self) -> bool {
        let overlap = |a: &Range<i32>, b: &Range<i32>| a.start < b.end && b.start < a.end;
        overlap(&self.x, &other.x) && overlap(&self.y, &other.y)
    }

    fn is_inside(&self, outer: &Self) -> bool {
        let inside = |a: &Range<i32>, b: &Range<i32>| b.start <= a.start && a.end <= b.end;
        inside(&self.x, &outer.x) && inside(&self.y, &outer.y)
    }
}

/// The two lines of text that describe a point.
struct Label {
    /// The position of the point.
    point: Pixel,
    title: String,
    subtitle: String,
}

/// Finds the place nearest to its point where a label lies within `plot_area` and overlaps nothing that is `occupied`.
/// At each height it tries the right side before the left. If there is no free place, the label goes beside the point.
fn place_label(label: &Label, plot_area: &Rect, occupied: &[Rect]) -> Rect {
    // The subtitle has a smaller font.
    let char_count = label.title.chars().count().max(label.subtitle.chars().count() * 3 / 4);
    let width = CHAR_WIDTH * char_count as i32;
    let (x, y) = label.point;
    let rect_at = |left: i32, lines_down: i32| {
        let top = y + lines_down * LINE_HEIGHT - LINE_HEIGHT / 2;
        Rect {
            x: left..left + width,
            y: top..top + 2 * LINE_HEIGHT,
        }
    };
    for distance in 0..HEIGHT / LINE_HEIGHT {
        for lines_down in [-distance, distance] {
            for left in [x + LABEL_GAP, x - LABEL_GAP - width] {
                let rect = rect_at(left, lines_down);
                if rect.is_inside(plot_area) && !occupied.iter().any(|other| other.overlaps(&rect)) {
                    return rect;
                }
            }
        }
    }
    rect_at(x + LABEL_GAP, 0)
}

/// Draws the labels in order, so that each avoids all points and the labels before it.
fn draw_labels(canvas: &DrawingArea<SVGBackend, Shift>, plot_area: &Rect, labels: &[Label]) -> DrawResult<()> {
    let mut occupied = Vec::new();
    for label in labels {
        let (x, y) = label.point;
        occupied.push(Rect {
            x: x - POINT_RADIUS..x + POINT_RADIUS,
            y: y - POINT_RADIUS..y + POINT_RADIUS,
        });
    }
    for label in labels {
        let (point_x, point_y) = label.point;
        let rect = place_label(label, plot_area, &occupied);
        // The text is aligned to the edge that is nearest to the point.
        let (text_x, aligned_edge) = if rect.x.start > point_x {
            (rect.x.start, HPos::Left)
        } else {
            (rect.x.end, HPos::Right)
        };
        let title_y = rect.y.start + LINE_HEIGHT / 2;
        // A label that had to move up or down is joined to its point by a line.
        if title_y != point_y {
            canvas.draw(&PathElement::new([label.point, (text_x, title_y)], BLACK.mix(0.4)))?;
        }
        let alignment = Pos::new(aligned_edge, VPos::Center);
        let title_style = TextStyle::from((FONT, 16)).pos(alignment);
        canvas.draw_text(&label.title, &title_style, (text_x, title_y))?;
        let subtitle_style = TextStyle::from((FONT, 13)).color(&MUTED_COLOR).pos(alignment);
        canvas.draw_text(&label.subtitle, &subtitle_style, (text_x, title_y + LINE_HEIGHT))?;
        occupied.push(rect);
    }
    Ok(())
}

/// Returns the range of the horizontal axis. It has a wider margin on the right, where most labels go.
fn size_axis(points: &[Point]) -> Range<f64> {
    let smallest = points.iter().map(|point| point.size).fold(f64::MAX, f64::min);
    let largest = points.iter().map(|point| point.size).fold(f64::MIN, f64::max);
    let margin = (0.1 * (largest - smallest)).max(0.02 * largest);
    (smallest - margin).max(0.0)..largest + 2.0 * margin
}

/// Returns the range of the vertical axis. It reaches a little beyond whole powers of ten, so that rounding cannot cost
/// the outermost ticks their labels.
fn divergence_axis(points: &[Point]) -> Range<f64> {
    let lowest = points.iter().map(|point| point.bar().low).fold(f64::MAX, f64::min);
    let highest = points.iter().map(|point| point.bar().high).fold(f64::MIN, f64::max);
    let power_of_ten_below = |value: f64| 10f64.powf(value.log10().floor());
    0.9 * power_of_ten_below(lowest)..11.0 * power_of_ten_below(highest)
}

/// Draws the whole plot, and returns it as SVG. `size_unit` names the unit of the points' sizes, and `caption` is the
/// line below the title.
fn draw(points: &[Point], size_unit: &str, title: &str, caption: &str) -> DrawResult<String> {
    let mut svg = String::new();
    let canvas = SVGBackend::with_string(&mut svg, (WIDTH as u32, HEIGHT as u32)).into_drawing_area();
    canvas.fill(&WHITE)?;
    canvas.draw_text(title, &(FONT, 21).into(), (16, 14))?;
    canvas.draw_text(caption, &(FONT, 15).into_font().color(&BLACK.mix(0.65)), (16, 38))?;

    let mut chart = ChartBuilder::on(&canvas)
        .margin(16)
        .margin_top(68)
        .x_label_area_size(44)
        .y_label_area_size(72)
        .build_cartesian_2d(size_axis(points), divergence_axis(points).log_scale())?;
    // Tick values carry rounding errors, as in 0.30000000000000004, which the conversion to f32 removes.
    let format_tick = |value: &f64| (*value as f32).to_string();
    chart
        .configure_mesh()
        .x_desc(format!("File size, {size_unit}"))
        .y_desc("Mean KL divergence (lower is better)")
        .x_label_formatter(&format_tick)
        .y_label_formatter(&format_tick)
        .x_max_light_lines(0)
        .bold_line_style(BLACK.mix(0.15))
        .light_line_style(BLACK.mix(0.05))
        .label_style((FONT, 16))
        .draw()?;

    let frontier_style = POINT_COLOR.mix(0.35).stroke_width(2);
    chart.draw_series([PathElement::new(pareto_frontier(points), frontier_style)])?;
    chart.draw_series(points.iter().map(|point| {
        let BarValues { low, mean, high } = point.bar();
        let style = if point.is_muted {
            MUTED_COLOR.into()
        } else {
            POINT_COLOR.filled()
        };
        ErrorBar::new_vertical(point.size, low, mean, high, style, 7)
    }))?;

    let mut labels = Vec::new();
    for point in points {
        labels.push(Label {
            point: chart.backend_coord(&point.coordinates()),
            title: point.title(),
            subtitle: point.subtitle.clone(),
        });
    }
    let (x, y) = chart.plotting_area().get_pixel_range();
    draw_labels(&canvas, &Rect { x, y }, &labels)?;
    canvas.present()?;
    // The chart and the canvas borrow `svg` until they are dropped.
    drop((chart, canvas));
    Ok(svg)
}

impl Report {
    /// Returns an SVG plot of each model's file size against its mean KL divergence. Fails if the report has no models
    /// other than the base.
    pub fn plot(&self) -> Result<String> {
        const MIB: u64 = 1 << 20;
        const GIB: u64 = 1 << 30;
        if self.models.is_empty() {
            return Err(Error::Request("there is no model to plot".into()));
        }
        let has_large_file = self.models.iter().any(|comparison| comparison.model.bytes >= GIB);
        let (size_unit, unit_bytes) = if has_large_file { ("GiB", GIB) } else { ("MiB", MIB) };
        let points: Vec<Point> = self
            .models
            .iter()
            .map(|comparison| self.point_for(comparison, unit_bytes))
            .collect();
        let title = format!("Distance from {}", printable(&self.public_name(&self.base.path)));
        let caption = printable(&self.caption("bars are"));
        draw(&points, size_unit, &title, &caption)
            .map_err(|error| Error::Request(format!("cannot draw the plot: {error}")))
    }

    /// Returns the point of one model, with its size in units of `unit_bytes`.
    fn point_for(&self, comparison: &Comparison, unit_bytes: u64) -> Point {
        let model = &comparison.model;
        let dominance = if comparison.beaten_by.is_some() {
            "; beaten"
        } else if comparison.tied_with.is_some() {
            "; tied"
        } else {
            ""
        };
        let has_wrong_token_ids = comparison
            .failures
            .iter()
            .any(|failure| matches!(failure, Failure::TokenIds { .. }));
        Point {
            name: self.public_name(&model.path),
            subtitle: format!("{}: {}{dominance}", model.type_label(), comparison.verdict),
            is_muted: comparison.beaten_by.is_some() || has_wrong_token_ids,
            size: model.bytes as f64 / unit_bytes as f64,
            divergence: comparison.kld_mean,
        }
    }
}

#[cfg(test)]
#[test]
fn the_frontier_leaves_out_files_that_a_smaller_one_beats() {
    let points = [(3.0, 0.1), (1.0, 0.5), (2.0, 0.6), (1.0, 0.4), (4.0, 0.1)].map(|(size, value)| Point {
        name: String::new(),
        subtitle: String::new(),
        is_muted: false,
        size,
        divergence: Estimate {
            value,
            standard_error: 0.0,
        },
    });
    assert_eq!(pareto_frontier(&points), [(1.0, 0.4), (3.0, 0.1)]);
}
